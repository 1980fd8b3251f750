"""From a request's fields to its `Plan`. Nothing here knows vLLM or a device.

Internal: see docs/api.md for what programs may use.
"""

__all__: list[str] = []
