"""The `kvevict` command, and what it adds to vLLM's HTTP server."""
