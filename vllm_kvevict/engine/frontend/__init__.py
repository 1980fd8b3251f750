"""What runs in the API server, or in the process that holds an `LLM`.

Internal: see docs/api.md for what programs may use.
"""

__all__: list[str] = []
