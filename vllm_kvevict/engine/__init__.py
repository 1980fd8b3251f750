"""All contact with vLLM's internals."""

import functools


@functools.cache
def register() -> None:
    """vLLM's plugin hook. It runs in every process, and changes no engine that does not ask."""
    from vllm_kvevict.engine.frontend import switch

    switch.install()
