"""The `kvevict` command, and what it adds to vLLM's HTTP server."""

import vllm_kvevict._compat  # noqa: F401  # keeps released names importable here too
