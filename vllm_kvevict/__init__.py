"""Per-request KV-cache eviction for stock vLLM."""
