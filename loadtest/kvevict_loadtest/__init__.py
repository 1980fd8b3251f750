"""Accuracy evaluation, load tests and their reports. All reach the server over HTTP."""

import vllm_kvevict._compat  # noqa: F401  # keeps released names importable here too
