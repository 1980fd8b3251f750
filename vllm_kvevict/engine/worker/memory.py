"""Makes vLLM leave room for the plugin's `Footprint` when it sizes the pool."""

from collections.abc import Callable
from typing import Any

from vllm_kvevict.cut.footprint import Footprint

MIB = 2**20


def pool_bytes(footprint: Footprint, budget: int, *beside: Callable[[int], int]) -> int:
    """`Footprint.pool_within`, or a message that says what took the memory."""
    if budget <= 0:
        return budget  # vLLM has a message for this
    if pool := footprint.pool_within(budget, *beside):
        return pool
    least = sum(part(1) for part in beside)
    raise ValueError(
        f"KV eviction needs {least / MIB:.0f} MiB beside the KV cache, but "
        f"only {budget / MIB:.0f} MiB are left for both. Free memory on the device, or lower "
        "--kv-rings or --kv-max-window."
    )


def blocks_beside_reserve(footprint: Footprint, pool: Any, measured: int) -> int:
    """Of the blocks that vLLM found room for in an `ExtensibleKVCache`, those that it may use."""
    budget = pool.physical_bytes_for(measured)
    return pool.blocks_within(pool_bytes(footprint, budget, footprint.reserved_bytes))


def lift_allocator_cap(pool: Any, measured: int) -> None:
    """vLLM capped torch's allocator for the pool that it measured. Give it what was kept back."""
    if pool.torch_memory_limit is not None:
        kept_back = pool.physical_bytes_for(measured) - pool.physical_bytes
        pool.set_torch_memory_limit(pool.torch_memory_limit + kept_back)
