"""Reading, moving and attending to entries in a paged cache. Nothing here knows vLLM.

Internal: see docs/api.md for what programs may use.
"""

__all__: list[str] = []
