"""Asks each engine how full its pool is. Nothing is collected per step, or unless someone asks."""

import asyncio
from dataclasses import asdict, dataclass, field
from typing import Any

METHOD = "kvevict_snapshot"
BACKGROUND = "kvevict-background-"
"""Begins the id of a request that the server makes itself, and that gives way to clients'."""


@dataclass
class Snapshot:
    pool_tokens: int
    used_blocks: int
    free_tokens: int
    running_requests: int
    waiting_requests: int
    resident_tokens: int
    """Entries that the running requests hold, per layer and KV head."""
    logical_tokens: int
    """What they would hold with the full cache."""
    protected_tokens: int
    freed_blocks: int = 0
    """This and `eviction_seconds` cover the time since they were last drained."""
    eviction_seconds: list[float] = field(default_factory=list)
    query_bytes: int = 0
    """This and `reserved_bytes` are of the worker that has most."""
    reserved_bytes: int = 0
    ring_waiting_requests: int = 0


def snapshot(core: Any, drain: bool) -> dict[str, Any]:
    """A method of `EngineCore`, which runs it between two steps."""
    scheduler = core.scheduler
    pool = scheduler.kv_cache_manager.block_pool
    logical = evicted = protected = 0
    for request in scheduler.running:
        logical += request.num_computed_tokens
        if plan := scheduler.plans.get(request.request_id):
            evicted += plan.evicted(request.num_computed_tokens)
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


async def snapshots(engine: Any, drain: bool = False) -> dict[int, Snapshot]:
    """By data-parallel rank, for an `AsyncLLM`."""
    client = engine.engine_core
    calls = [client._call_utility_async(METHOD, drain, engine=e) for e in client.core_engines]
    found = [Snapshot(**fields) for fields in await asyncio.gather(*calls)]
    return dict(zip(client.engine_ranks_managed, found, strict=True))
