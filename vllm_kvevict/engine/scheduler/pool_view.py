"""Shows the block pool and the queues of vLLM's scheduler to code that must not change them."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence

from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_kvevict.engine.scheduler.block_manager import EvictingManager


class PoolView:
    """Counts in blocks of one evicting KV cache group. The others hold as many."""

    def __init__(self, scheduler: Scheduler, managers: Sequence[EvictingManager]) -> None:
        self._scheduler = scheduler
        self._manager = managers[0]
        self.num_groups = len(managers)
        self.block_size = managers[0].block_size

    @property
    def step(self) -> int:
        return self._scheduler.current_step

    @property
    def running(self) -> Sequence[Request]:
        return self._scheduler.running

    @property
    def prefilling(self) -> Collection[Request]:
        return self._scheduler._inflight_prefills

    @property
    def has_waiting(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.async_kv_waiting)

    def admissible(self) -> Iterator[Request]:
        """Return the waiting requests in order, as far as `max_num_seqs` would let them run."""
        num_free = self._scheduler.max_num_active_reqs - len(self.running)
        queues = itertools.chain(self._scheduler.waiting, self._scheduler.async_kv_waiting)
        return itertools.islice(queues, max(num_free, 0))

    def priority(self, request: Request) -> int:
        """Return vLLM's priority, in which the lowest number goes first, if vLLM heeds it."""
        return request.priority if self._scheduler.policy == SchedulingPolicy.PRIORITY else 0

    def blocks_for(self, num_entries: int) -> int:
        return -(-num_entries // self.block_size)

    def num_free_blocks(self) -> int:
        return self._manager.block_pool.get_num_free_blocks() // self.num_groups

    def num_used_blocks(self) -> int:
        return self._manager.block_pool.num_gpu_blocks // self.num_groups - self.num_free_blocks()

    def num_blocks_being_freed(self) -> int:
        """Count the blocks that evictions gave up, and that a connector still reads."""
        return self._manager.connector_adapter.num_held_blocks // self.num_groups

    def num_spare_blocks(self) -> int:
        """Count the blocks that stay free once every running request has computed its tokens."""
        num_all_groups = len(self._scheduler.kv_cache_config.kv_cache_groups)
        num_free = self._manager.block_pool.get_num_free_blocks() // num_all_groups
        uncomputed = (max(r.num_tokens - r.num_computed_tokens, 0) for r in self.prefilling)
        return num_free - len(self.running) - sum(count // self.block_size for count in uncomputed)

    def num_blocks_of(self, request: Request) -> int:
        """Count the request's blocks, with its side blocks."""
        side = self._manager.side_blocks.get(request.request_id)
        num_side_blocks = 0 if side is None else len(side.buffer) + len(side.metadata)
        return len(self._manager.req_to_blocks.get(request.request_id, ())) + num_side_blocks

    def num_shared_blocks(self, request: Request) -> int:
        """Count the request's leading blocks that other requests hold too."""
        blocks = self._manager.req_to_blocks.get(request.request_id, ())
        if not blocks or blocks[0].ref_cnt < 2:
            return 0
        return bisect.bisect(blocks, False, key=lambda block: block.ref_cnt < 2)

    def num_hit_blocks_in_use(self, request: Request) -> int:
        """Count the blocks that a waiting request would share with running ones."""
        find = self._scheduler.kv_cache_manager.coordinator.find_longest_cache_hit
        by_group = find(request.block_hashes, request.num_tokens - 1)[0]
        return sum(block.ref_cnt > 0 for block in by_group[self._manager.kv_cache_group_id])
