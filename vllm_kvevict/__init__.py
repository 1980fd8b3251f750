"""Per-request KV-cache eviction for stock vLLM. docs/api.md lists what programs may use."""
