"""Says how full the pool is. Nothing is collected per step, or unless someone asks."""

from dataclasses import asdict
from typing import cast

from vllm.v1.engine.core import EngineCore

from vllm_kvevict.engine.messages import BACKGROUND, Snapshot
from vllm_kvevict.engine.scheduling.scheduler import SyncScheduler


def snapshot(core: EngineCore, drain: bool) -> dict[str, object]:
    """A method of `EngineCore`, which runs it between two steps."""
    scheduler = cast(SyncScheduler, core.scheduler)
    pool = scheduler.kv_cache_manager.block_pool
    logical = evicted = protected = 0
    for request in scheduler.running:
        logical += request.num_computed_tokens
        if progress := scheduler.progress.get(request.request_id):
            evicted += progress.evicted
        if plan := scheduler.plans.get(request.request_id):
            protected += plan.protection.count(request.num_computed_tokens)
    used = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # one is never given out
    managers = scheduler.managers
    running = {request.request_id for request in scheduler.running}
    found = Snapshot(
        pool_tokens=scheduler.pool_tokens,
        used_blocks=used,
        free_tokens=max(scheduler.pool_tokens - used // len(managers) * managers[0].block_size, 0),
        running_requests=len(running),
        waiting_requests=sum(
            not r.startswith(BACKGROUND) for r in scheduler.requests.keys() - running
        ),
        resident_tokens=logical - evicted,
        logical_tokens=logical,
        protected_tokens=protected,
        ring_waiting_requests=len(scheduler.rings.refused & scheduler.requests.keys()),
    )
    if scheduler.worker_bytes is None:
        scheduler.worker_bytes = max(core.collective_rpc("kvevict_bytes"), key=sum)
    found.query_bytes, found.reserved_bytes = scheduler.worker_bytes
    if drain and scheduler.untimed_tasks:
        scheduler.untimed_tasks = False
        found.eviction_seconds = max(core.collective_rpc("kvevict_seconds"), key=sum)
        for manager in managers:
            found.freed_blocks += manager.freed_blocks
            manager.freed_blocks = 0
    return asdict(found)
