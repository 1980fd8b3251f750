"""Forecasts the blocks that requests will hold, as far ahead as an eviction takes to arrange."""

from collections import Counter

from vllm.config import VllmConfig
from vllm.v1.request import Request

from vllm_kvevict.engine.config import server_settings
from vllm_kvevict.engine.scheduler.pool_view import PoolView
from vllm_kvevict.engine.scheduler.request_state import DeferredEviction, Progress, RequestState
from vllm_kvevict.engine.scheduler.request_table import RequestTable
from vllm_kvevict.planning.plan import Plan

PERIOD = 4
"""Steps between forecasts. They visit every request, so none is made while there is room."""


class Forecast:
    """Reads the pool and the requests, and changes neither. Counts are in `PoolView`'s blocks."""

    def __init__(self, config: VllmConfig, pool: PoolView, table: RequestTable) -> None:
        self.pool = pool
        self.table = table
        self.horizon = 0
        """How far it looks ahead, in output tokens."""
        self.held_back: frozenset[str] = frozenset()
        """The presets that the operator has switched off since requests were planned with them."""
        self._windows = Counter[int]()
        self._recalling: dict[str, Plan] = {}
        self._max_model_len = config.model_config.max_model_len
        self._max_steps_in_flight = config.max_concurrent_batches
        self._margin = 2 * PERIOD * (1 + config.num_speculative_tokens)
        if config.num_speculative_tokens:
            self._margin += self._max_steps_in_flight
        self.max_horizon = (server_settings(config).max_window or 0) + self._margin

    def count(self, request_id: str, plan: Plan, change: int) -> None:
        """Note that a request came (1) or left (-1). The horizon covers those that are here."""
        if plan.recalls and change > 0:
            self._recalling[request_id] = plan
        else:
            self._recalling.pop(request_id, None)
        self._windows += Counter({plan.num_queries: change})
        self.horizon = max(self._windows, default=0) + self._margin

    def has_room(self, num_more_tokens: int = 0) -> bool:
        """Say whether the blocks will suffice, by a quick test that errs towards false."""
        pool = self.pool
        prompts = sum(pool.blocks_for(r.num_tokens) + self.side_blocks(r) for r in pool.prefilling)
        growth = (len(pool.running) + 1) * (pool.blocks_for(self.horizon) + 1)
        needed = prompts + growth + pool.blocks_for(num_more_tokens)
        if self._recalling:  # a first eviction writes its sketches before it frees anything
            longest = min(
                pool.num_used_blocks() * pool.block_size + num_more_tokens, self._max_model_len
            )
            needed += next(iter(self._recalling.values())).num_sketch_blocks(longest)
        return pool.num_free_blocks() > needed

    def all_will_fit(self) -> bool:
        """Say whether the running requests could all reach their `max_tokens` without evicting."""
        num_free = self.pool.num_free_blocks()
        for request in self.pool.running:
            num_free -= max(
                self.pool.blocks_for(_max_num_tokens(request)) - self.pool.num_blocks_of(request), 0
            )
            if num_free < 0:
                return False
        return True

    def sketch_blocks(self, request: Request) -> int:
        """Return what a deferred `recall` request needs for a moment, if it begins to evict."""
        is_deferred = isinstance(self.table.states.get(request.request_id), DeferredEviction)
        return self.side_blocks(request) if is_deferred and self.recalls(request) else 0

    def recalls(self, request: Request) -> bool:
        return request.request_id in self._recalling

    def host_pages(self, request: Request) -> int:
        """Return the host pages with which a request would begin to evict now."""
        state = self.table.states[request.request_id]
        position = self.position_at_horizon(request)
        return self.table.host.num_to_begin(state.plan, position, state.max_num_tokens)

    def side_blocks(self, request: Request) -> int:
        """Return the most side blocks that a request holds while it evicts."""
        state = self.table.states.get(request.request_id)
        return _side_blocks(request, state, self.position_at_horizon(request)) if state else 0

    def position_at_horizon(self, request: Request) -> int:
        return max(request.num_computed_tokens, request.num_tokens) + self.horizon

    def plan_if_activated(self, request: Request) -> Plan:
        """Return a deferred request's plan, if it were to begin evicting now."""
        state = self.table.states[request.request_id]
        assert isinstance(state, DeferredEviction)
        return state.activated_plan(self._progress(request))

    def gain(self, request: Request) -> int:
        """Return what a deferred request would hold less at the horizon, if it began now."""
        state = self.table.states.get(request.request_id)
        if not isinstance(state, DeferredEviction) or state.plan.preset in self.held_back:
            return 0
        position = self.position_at_horizon(request)
        end = min(position, state.max_num_tokens)
        if state.min_first_eviction > end or self._ends_first(request, position):
            return 0
        if state.earliest_eviction(self._progress(request)) > end:
            return 0
        host = self.table.host
        if host.num_to_begin(state.plan, position, state.max_num_tokens) > host.num_spare:
            return 0
        num_shared = self.pool.num_shared_blocks(request)
        num_held = self.pool.blocks_for(end) + state.num_side_blocks(end)
        return num_held - num_shared - self._own_blocks(state, num_shared, end)

    def growth(self, request: Request) -> int:
        """Return what a running request will hold more at the horizon."""
        num_held = self.pool.num_blocks_of(request)
        num_shared = self.pool.num_shared_blocks(request)
        position = self.position_at_horizon(request)
        if self._ends_first(request, position):
            return num_shared - num_held
        state = self.table.states.get(request.request_id)
        end = min(position, _max_num_tokens(request))
        if isinstance(state, DeferredEviction):
            return self.pool.blocks_for(end) + state.num_side_blocks(end) - num_held
        if state and state.plan.first_decode_eviction <= end:
            return self._own_blocks(state, num_shared, end) - (num_held - num_shared)
        num_entries = state.plan.num_kept(end) if state else end
        return self.pool.blocks_for(num_entries) + self.side_blocks(request) - num_held

    def peak(self, request: Request, may_evict: bool = True) -> int:
        """Return the most blocks that it holds up to the horizon, if it evicts once that pays."""
        position = self.position_at_horizon(request)
        end = min(position, _max_num_tokens(request))
        state = self.table.states.get(request.request_id)
        if state is None:
            return self.pool.blocks_for(end)
        plan = state.plan
        if isinstance(state, DeferredEviction):
            if may_evict and self.gain(request) > 0:
                first_eviction = state.earliest_eviction(self._progress(request))
                return self.pool.blocks_for(first_eviction) + _side_blocks(request, state, position)
            return self.pool.blocks_for(end) + state.num_side_blocks(end)
        if state.next_eviction.previous >= plan.prompt_tokens:
            num_entries = min(plan.capacity + plan.interval, end - state.next_eviction.num_evicted)
        else:
            num_entries = plan.peak(end)
        return self.pool.blocks_for(num_entries) + _side_blocks(request, state, position)

    def _progress(self, request: Request) -> Progress:
        num_drafts = self.table.states[request.request_id].num_drafts
        return Progress(
            num_verified_tokens=request.num_computed_tokens - num_drafts,
            num_tokens=request.num_tokens,
            # `DraftLimiter` needs that many more positions before a step boundary.
            num_unsure=num_drafts + self._max_steps_in_flight if num_drafts else 0,
        )

    def _ends_first(self, request: Request, at_horizon: int) -> bool:
        """Say whether the request will finish before an eviction scheduled now could run."""
        return _max_num_tokens(request) <= at_horizon - self._margin

    def _own_blocks(self, state: RequestState, num_shared: int, end: int) -> int:
        """Count a request's own blocks once it evicts. Only a protected prefix stays shared."""
        plan = state.plan
        still_shared = num_shared and min(
            num_shared, plan.protection.prefix // self.pool.block_size
        )
        return (
            self.pool.blocks_for(plan.capacity + plan.interval)
            + state.max_side_blocks(end)
            - still_shared
        )


def _side_blocks(request: Request, state: RequestState, position: int) -> int:
    return state.max_side_blocks(position, request.num_computed_tokens < request.num_prompt_tokens)


def _max_num_tokens(request: Request) -> int:
    return request.num_prompt_tokens + request.max_tokens - 1
