"""Mixes eviction into whichever worker the platform chose.

vLLM takes a worker class only as a dotted name, and imports it in another process. So the name
itself carries the platform's class, and this module makes the subclass on demand.
"""

import functools

PREFIX = "Evicting/"


def name_for(platform_worker: str) -> str:
    return f"{__name__}.{PREFIX}{platform_worker.replace('.', '/')}"


@functools.cache
def __getattr__(name: str) -> type:
    if not name.startswith(PREFIX):
        raise AttributeError(name)
    from vllm.utils.import_utils import resolve_obj_by_qualname

    # First, because CPU workers patch torch as they are imported.
    base = resolve_obj_by_qualname(name.removeprefix(PREFIX).replace("/", "."))
    from vllm_kvevict.engine.worker.worker import EvictingWorker

    return type(f"Evicting{base.__name__}", (EvictingWorker, base), {})
