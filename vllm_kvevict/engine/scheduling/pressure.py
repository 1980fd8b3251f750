"""Decides which `kv_when: pressure` requests begin to evict, and where.

That is all it decides. From then on the request has an ordinary plan, and so can be replayed.
"""

import bisect
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request, RequestStatus

from vllm_kvevict.engine.scheduling.progress import Dormant, Progress
from vllm_kvevict.planning.timetable import Plan

if TYPE_CHECKING:
    from vllm_kvevict.engine.scheduling.scheduler import SyncScheduler

PERIOD = 4
"""Steps between forecasts. They visit every request, so none is made while there is room."""


class Pressure:
    """Looks as far ahead as a cut takes to arrange. Counts are in blocks of one cache group."""

    def __init__(self, scheduler: "SyncScheduler") -> None:
        self.scheduler, self.manager = scheduler, scheduler.managers[0]
        self.requests: set[str] = set()
        """Those that asked for `pressure`, whether or not it has come."""
        self.cut: set[str] = set()
        """Those that have had a cut, perhaps before a preemption."""
        self.horizon = 0
        """In output tokens."""
        self._depth = scheduler.vllm_config.max_concurrent_batches
        drafts = scheduler.num_spec_tokens
        self._margin = 2 * PERIOD * (1 + drafts) + (self._depth if drafts else 0)
        self._refused = False
        self._next_forecast = self._headroom_until = self._headroom = self._free_then = 0

    def add(self, request: Request, plan: Plan, most: int) -> Progress:
        self.requests.add(request.request_id)
        self.horizon = max(self.horizon, plan.num_queries + self._margin)
        if self.outgrows_pool(request, most):
            return Progress(plan, most=most)
        return Dormant.of(plan, most)

    def forget(self, request_id: str) -> None:
        self.requests.discard(request_id)
        self.cut.discard(request_id)

    def outgrows_pool(self, request: Request, most: int) -> bool:
        """Whether it must begin now, even if it had the pool to itself."""
        return most > self.scheduler.pool_tokens <= self._reach(request)

    def allocate(
        self,
        allocate_slots: Callable[..., KVCacheBlocks | None],
        request: Request,
        *args: object,
        **kwargs: object,
    ) -> KVCacheBlocks | None:
        """A newcomer must leave what those that run will need before they can be cut."""
        if not self.requests or request.status == RequestStatus.RUNNING:
            return allocate_slots(request, *args, **kwargs)
        scheduler, cache = self.scheduler, self.scheduler.kv_cache_manager
        watermark, tight = cache.watermark_blocks, not self._roomy(request.num_tokens)
        if tight:
            own = max(self._blocks(self._peak(request)) - self._blocks(request.num_tokens), 0)
            cache.watermark_blocks += (self._all_headroom() + own) * len(scheduler.managers)
        try:
            blocks = allocate_slots(request, *args, **kwargs)
        finally:
            cache.watermark_blocks = watermark
        if blocks is not None:
            self._headroom += self._headroom_of(request)
            self._headroom_until = scheduler.current_step + tight
            self._next_forecast = 0  # it was let in on the promise of cuts
            return blocks
        self._refused = True
        progress = scheduler.progress.get(request.request_id)
        if isinstance(progress, Dormant) and progress.asked.whole and not request.num_preemptions:
            scheduler.follow(request, Progress(progress.asked, most=progress.most))  # in chunks
        return None

    def victims(self, scheduled: dict[str, int]) -> list[Request]:
        """Those that must begin to evict now, so that nobody waits for blocks or is preempted."""
        scheduler = self.scheduler
        if scheduler.current_step < self._next_forecast or not scheduler.running:
            return []
        refused, self._refused = self._refused, False
        if not refused and self._roomy():
            return []
        self._next_forecast = scheduler.current_step + PERIOD
        gains = {r: gain for r in scheduler.running if (gain := self._gain(r)) > 0}
        if not gains:
            return []
        growth = sum(map(self._growth, scheduler.running))
        short = growth - self._free() - self._held_back()
        if refused:  # also for blocks of another cache group, which are not counted here
            short = max(short + self._queued(sum(gains.values()) - short), growth >= 0)
        chosen = []
        for request in sorted(gains, key=lambda r: (not self.plan_for(r).looks, -gains[r])):
            name = request.request_id
            if short > 0 and name in scheduled and self._claim(request):
                chosen.append(request)
                short -= gains[request]
        return chosen

    def plan_for(self, request: Request) -> Plan:
        """The dormant request's plan, if it were to begin now."""
        dormant = self.scheduler.progress[request.request_id]
        assert isinstance(dormant, Dormant)
        return dormant.woken(*self._standing(request))

    def _claim(self, request: Request) -> bool:
        """Nobody is cut who would then have to wait for a ring."""
        return self.scheduler.rings.claim(request.request_id, self.plan_for(request))

    def _standing(self, request: Request) -> tuple[int, int, bool, int]:
        has_ring = request.request_id in self.scheduler.rings.loans
        drafts = self.scheduler.progress[request.request_id].drafts
        unsure = drafts and drafts + self._depth  # a fence stands that far before its stop
        return request.num_computed_tokens - drafts, request.num_tokens, has_ring, unsure

    def _blocks(self, entries: int) -> int:
        return cdiv(entries, self.manager.block_size)

    def _free(self) -> int:
        return self.manager.block_pool.get_num_free_blocks() // len(self.scheduler.managers)

    def _held_back(self) -> int:
        holds = self.scheduler.offloading.holds if self.scheduler.offloading else ()
        return sum(len(hold.blocks) for hold in holds) // len(self.scheduler.managers)

    def _roomy(self, more_tokens: int = 0) -> bool:
        """A quick test that errs towards false."""
        unread = sum(self._blocks(r.num_tokens) for r in self.scheduler._inflight_prefills)
        growth = (len(self.scheduler.running) + 1) * (self._blocks(self.horizon) + 1)
        return self._free() > unread + growth + self._blocks(more_tokens)

    def _reach(self, request: Request) -> int:
        return max(request.num_computed_tokens, request.num_tokens) + self.horizon

    def _most(self, request: Request) -> int:
        return request.num_prompt_tokens + request.max_tokens - 1

    def _ends_first(self, request: Request) -> bool:
        """Before a cut that was decided now could fall."""
        return self._most(request) <= self._reach(request) - self._margin

    def _held(self, request: Request) -> tuple[int, int]:
        """Its blocks, and how many of the first of them others share."""
        blocks = self.manager.req_to_blocks.get(request.request_id, ())
        return len(blocks), bisect.bisect(blocks, False, key=lambda block: block.ref_cnt < 2)

    def _once_cut(self, plan: Plan, shared: int) -> int:
        """An evicting request's own blocks. Only a protected prefix stays shared."""
        still_shared = min(shared, plan.protection.prefix // self.manager.block_size)
        return self._blocks(plan.capacity + plan.interval) - still_shared

    def _gain(self, request: Request) -> int:
        """What a dormant request would hold less at the horizon, if it began now."""
        dormant, reach = self.scheduler.progress.get(request.request_id), self._reach(request)
        if not isinstance(dormant, Dormant) or self._ends_first(request):
            return 0
        reach = min(reach, dormant.most)
        if dormant.earliest_cut(*self._standing(request)) > reach:
            return 0
        shared = self._held(request)[1]
        return self._blocks(reach) - shared - self._once_cut(dormant.plan, shared)

    def _growth(self, request: Request) -> int:
        """What a running request will hold more at the horizon."""
        progress, reach = self.scheduler.progress.get(request.request_id), self._reach(request)
        held, shared = self._held(request)
        if self._ends_first(request):
            return shared - held
        reach = min(reach, self._most(request))
        if progress and progress.plan.first_late_cut <= reach:
            return self._once_cut(progress.plan, shared) - (held - shared)
        return self._blocks(progress.plan.kept(reach) if progress else reach) - held

    def _peak(self, request: Request) -> int:
        """The most entries that it holds up to the horizon, if it is cut as soon as that pays."""
        reach = min(self._reach(request), self._most(request))
        if (progress := self.scheduler.progress.get(request.request_id)) is None:
            return reach
        plan = progress.plan
        if isinstance(progress, Dormant) and self._gain(request) > 0:
            return progress.earliest_cut(*self._standing(request))
        if progress.last_cut >= plan.prompt_tokens:
            return min(plan.capacity + plan.interval, reach - progress.evicted)
        return plan.peak(reach)

    def _all_headroom(self) -> int:
        """A refusal stands for a few steps, unless blocks come back."""
        step, free = self.scheduler.current_step, self._free()
        if step >= self._headroom_until or free > self._free_then:
            self._headroom = sum(map(self._headroom_of, self.scheduler.running))
            self._headroom_until = step + PERIOD
        self._free_then = free
        return self._headroom

    def _headroom_of(self, request: Request) -> int:
        if request.request_id not in self.requests:
            return 0
        return max(self._blocks(self._peak(request)) - self._held(request)[0], 0)

    def _queued(self, enough: int) -> int:
        """What the waiting requests that have a seat need, counted no further than `enough`."""
        scheduler, total = self.scheduler, 0
        find = scheduler.kv_cache_manager.coordinator.find_longest_cache_hit
        group = self.manager.kv_cache_group_id
        seats = range(scheduler.max_num_active_reqs - len(scheduler.running))
        for _, request in zip(seats, scheduler.waiting, strict=False):
            hits = find(request.block_hashes, request.num_tokens - 1)[0][group]
            total += self._blocks(self._peak(request)) - sum(block.ref_cnt > 0 for block in hits)
            if total >= enough:
                break
        return total
