"""What runs in each worker: it decides which entries survive.

Internal: see docs/api.md for what programs may use.
"""

__all__: list[str] = []
