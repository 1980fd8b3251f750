"""Decides which `kv_when: pressure` requests begin to evict, and when a newcomer must wait.

It only returns decisions, which the scheduler applies. An activated request has an ordinary plan,
and so can be replayed. Where an eviction could leave someone worse off than under stock vLLM, none
is chosen: vLLM then lets a request wait, or preempts one.
"""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_kvevict.engine.scheduler.backlog import Backlog
from vllm_kvevict.engine.scheduler.forecast import PERIOD, Forecast
from vllm_kvevict.engine.scheduler.request_state import DeferredEviction, RequestState
from vllm_kvevict.planning.limits import room_for_entries
from vllm_kvevict.planning.plan import Plan

RETURNING_SHARE = 1 / 8
"""A request that found this much of its prompt cached, for itself alone, is part of a dialogue."""
REQUESTS_PER_STEP = 256
"""A refusal stands for one step for each so many running requests, up to `PERIOD`."""


@dataclass
class RequestHistory:
    """Holds what is known of a request that asked for `pressure`. It outlasts a preemption."""

    plan: Plan
    admitted_at: int | None = None
    """The step in which it first ran."""
    num_cached_tokens: int = 0
    """Its first hit in the pool's own prefix cache."""
    has_evicted: bool = False


class _RoomToBegin:
    """Counts what is left for the `recall` requests that begin in one step."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        self.num_blocks = forecast.pool.num_spare_blocks()
        self.num_host_pages = forecast.table.host.num_spare
        self.is_first = True
        """The first need not find free blocks, or nobody could begin in a full pool."""

    def take(self, request: Request) -> bool:
        if not self.forecast.recalls(request):
            return True
        if self.num_blocks <= 0 and not self.is_first:
            return False
        num_blocks = self.forecast.sketch_blocks(request)
        if num_blocks > self.num_blocks and not self.is_first:
            return False
        num_host_pages = self.forecast.host_pages(request)
        if num_host_pages > self.num_host_pages:
            return False
        self.num_blocks -= num_blocks
        self.num_host_pages -= num_host_pages
        self.is_first = False
        return True


class _QueueNeeds:
    """Sums the blocks that waiting requests need, and visits no more of them than it must."""

    def __init__(self, needs: Iterator[int]) -> None:
        self._needs = needs
        self.first = next(needs, None)
        """What the head of the queue needs, if there is one."""
        self._total = self.first or 0

    def exceed(self, num_blocks: int) -> bool:
        if self._total > num_blocks:
            return True
        for need in self._needs:
            self._total += need
            if self._total > num_blocks:
                return True
        return False


class Pressure:
    """Chooses which deferred requests start to evict. It counts in `PoolView`'s blocks."""

    def __init__(
        self, forecast: Forecast, pool_tokens: int, max_capacity: int | None, num_spec_tokens: int
    ) -> None:
        self.forecast = forecast
        self.pool = forecast.pool
        self.backlog = Backlog()
        self.requests: dict[str, RequestHistory] = {}
        self.num_evicting_requests = 0
        """How many have begun to evict since this was last drained."""
        self._pool_tokens = pool_tokens
        self._max_capacity = max_capacity or pool_tokens
        self._num_spec_tokens = num_spec_tokens
        self._refused_at = -1
        """The last step in which a waiting request found no blocks."""
        self._refusal_stands_until = 0
        """Blocks come back in every step of a large batch, but counting them visits all of it."""
        self._next_forecast = 0
        self._headroom = 0
        """What running requests need before their evictions. It holds until `_headroom_until`."""
        self._headroom_until = 0
        self._sketch_headroom = 0
        """What the largest needs for its sketches. They take turns, so one such room serves all."""
        self._num_free_at_last_refusal = 0

    def add(self, request: Request, plan: Plan, max_num_tokens: int) -> RequestState:
        """Return a new request's state: deferred, unless it must begin to evict at once."""
        self.requests[request.request_id] = RequestHistory(plan)
        self.forecast.count(request.request_id, plan, 1)
        room = room_for_entries(plan.unchunked or plan, max_num_tokens, self._pool_tokens)
        state = DeferredEviction(plan, max_num_tokens, min(room, self._max_capacity))
        return RequestState(plan, max_num_tokens) if self.outgrows(request, state) else state

    def remove(self, request_id: str) -> None:
        history = self.requests.pop(request_id, None)
        if history:
            self.forecast.count(request_id, history.plan, -1)
        if not self.requests:
            self.backlog = Backlog()

    def outgrows(self, request: Request, state: DeferredEviction) -> bool:
        """Say whether it must begin now, to stay within the pool and `--kv-max-capacity`."""
        position = self.forecast.position_at_horizon(request)
        return state.max_num_tokens > state.max_num_entries <= position

    def may_outgrow_at(self, state: DeferredEviction) -> int:
        """Return a position before which `outgrows` is false, whichever requests come."""
        return state.max_num_entries - self.forecast.max_horizon - 1

    def note_first_eviction(self, request_id: str) -> None:
        history = self.requests[request_id]
        self.num_evicting_requests += not history.has_evicted
        history.has_evicted = True

    def note_step(self, output: SchedulerOutput) -> None:
        for new in output.scheduled_new_reqs:
            history = self.requests.get(new.req_id)
            if history and history.admitted_at is None:
                history.admitted_at = self.pool.step
        num_decode_tokens = len(output.num_scheduled_tokens) * (1 + self._num_spec_tokens)
        self.backlog.note_step(
            self.pool.step,
            waiting=self.pool.has_waiting,
            refused=self._refused_at == self.pool.step,
            num_prefill_tokens=max(output.total_num_scheduled_tokens - num_decode_tokens, 0),
        )

    # Admission

    def is_tight_for(self, request: Request) -> bool:
        """Say whether a newcomer may take blocks that others need before they can evict."""
        return not self.forecast.has_room(request.num_tokens)

    def blocks_to_leave(self, request: Request) -> int:
        """Return the blocks that must stay free if this newcomer is admitted to a tight pool."""
        num_free = self.pool.num_free_blocks()
        if self.pool.step < self._refusal_stands_until:
            return num_free
        # This visits every request, so a refusal stands for a few steps unless blocks come back.
        if self.pool.step >= self._headroom_until or num_free > self._num_free_at_last_refusal:
            self._headroom = sum(map(self._headroom_of, self.pool.running))
            recalling = filter(self.forecast.recalls, self.pool.running)
            longest_first = sorted(recalling, key=lambda each: -each.num_tokens)
            self._sketch_headroom = next(filter(None, map(self._sketches_of, longest_first)), 0)
            self._headroom_until = self.pool.step + PERIOD
        self._num_free_at_last_refusal = num_free
        peak = self.forecast.peak(request, may_evict=not self.forecast.recalls(request))
        own = max(peak - self.pool.blocks_for(request.num_tokens), 0)
        return self._headroom + own + max(self._sketch_headroom, self._sketches_of(request))

    def note_admitted(self, request: Request, was_tight: bool, num_cached_tokens: int) -> None:
        history = self.requests.get(request.request_id)
        if history and history.admitted_at is None:
            history.num_cached_tokens = num_cached_tokens
        self._headroom += self._headroom_of(request)
        self._sketch_headroom = max(self._sketch_headroom, self._sketches_of(request))
        self._headroom_until = self.pool.step + 1 if was_tight else self.pool.step
        self._next_forecast = 0  # it was let in on the promise of evictions

    def note_refused(self) -> None:
        self._refused_at = self.pool.step
        # Requests that wait to write their sketches take turns, and would get fewer.
        if self._refused_at >= self._refusal_stands_until and not self._sketch_headroom:
            num_steps = min(len(self.pool.running) // REQUESTS_PER_STEP, PERIOD)
            self._refusal_stands_until = self._refused_at + num_steps

    def should_prefill_in_chunks(self, request: Request, state: DeferredEviction) -> bool:
        """Say whether a refused request, whose plan allows it, should evict during its prefill."""
        if not state.asked.unchunked or request.num_preemptions or not self.backlog.lacks_blocks:
            return False
        if state.plan.preset in self.forecast.held_back:
            return False
        priority = self.pool.priority
        less_important = (r for r in self.pool.running if priority(r) > priority(request))
        return not any(self.forecast.gain(other) > 0 for other in less_important)

    def _headroom_of(self, request: Request) -> int:
        history = self.requests.get(request.request_id)
        if history is None:
            return 0
        may_evict = not (history.has_evicted or history.plan.recalls or self._will_return(request))
        return max(self.forecast.peak(request, may_evict) - self.pool.num_blocks_of(request), 0)

    def _sketches_of(self, request: Request) -> int:
        if not self.forecast.recalls(request) or self._will_return(request):
            return 0
        return self.forecast.sketch_blocks(request) if self.forecast.gain(request) > 0 else 0

    # Choosing who evicts

    def choose(self, scheduled: Container[str]) -> list[Request]:
        """Return those that must begin to evict now, so that nobody idles or is preempted.

        Only a `scheduled` request can begin.
        """
        pool = self.pool
        if pool.step < self._next_forecast or not pool.running:
            return []
        queue_is_stalled = self.backlog.lacks_blocks and pool.step - self._refused_at < PERIOD
        if not queue_is_stalled and self.forecast.has_room():
            return []
        self._next_forecast = pool.step + PERIOD
        if not queue_is_stalled and self.forecast.all_will_fit():
            return []
        all_gains = zip(pool.running, map(self.forecast.gain, pool.running), strict=True)
        gains = {request: gain for request, gain in all_gains if gain > 0}
        if not gains:
            return []
        growth = sum(map(self.forecast.growth, pool.running))
        shortfall = growth - pool.num_free_blocks() - pool.num_blocks_being_freed()
        shortfall += self.forecast.side_blocks(max(gains, key=gains.__getitem__))  # needed first
        chosen: list[Request] = []
        num_preemptible = 0
        room = _RoomToBegin(self.forecast)
        least_important_first = sorted(pool.running, key=pool.priority, reverse=True)
        for priority, group in itertools.groupby(least_important_first, pool.priority):
            peers = list(group)
            candidates = [request for request in peers if request in gains]
            queue = _QueueNeeds(self._needs_of_queue(priority) if queue_is_stalled else iter(()))
            for request in sorted(candidates, key=lambda r: self._reluctance(r, gains[r])):
                if queue.first is None:
                    needed = shortfall > num_preemptible
                elif growth >= 0 and not chosen:
                    needed = True  # another cache group, which is not counted here, may be short
                elif self._is_established(request):  # its prompt goes only to move the queue at all
                    needed = queue.first > -shortfall
                else:
                    needed = queue.exceed(-shortfall)
                can_begin = request.request_id in scheduled
                if needed and can_begin and not self._will_return(request) and room.take(request):
                    chosen.append(request)
                    shortfall -= gains.pop(request)
            if any(request in gains for request in candidates):
                break  # nobody evicts while a less important request could
            num_preemptible += sum(pool.num_blocks_of(r) for r in peers if r not in chosen)
        return chosen

    def _needs_of_queue(self, priority: int) -> Iterator[int]:
        """Yield the blocks that each waiting request of this priority or better needs."""
        for request in self.pool.admissible():
            if self.pool.priority(request) > priority:
                return
            yield self.forecast.peak(request) - self.pool.num_hit_blocks_in_use(request)

    def _reluctance(self, request: Request, gain: int) -> tuple[bool, float]:
        """Rank a candidate: those that free most, and then established ones from the youngest."""
        established = self._is_established(request)
        return established, -request.arrival_time if established else -gain

    def _is_established(self, request: Request) -> bool:
        """Say whether evicting would cost the prompt of a request that ran before a queue formed.

        It may be the first turn of a dialogue, and it did not bring the pressure about.
        """
        history = self.requests[request.request_id]
        since = self.backlog.since
        ran_before = since is None or (history.admitted_at or 0) < since
        return ran_before and not history.plan.answer_only

    def _will_return(self, request: Request) -> bool:
        """Say whether evicting would drop cached blocks that this request's next turn would hit."""
        history = self.requests[request.request_id]
        if not history.num_cached_tokens:
            return False
        num_shared = self.pool.num_shared_blocks(request) * self.pool.block_size
        own_hit = history.num_cached_tokens - max(num_shared, history.plan.protection.prefix)
        return own_hit >= RETURNING_SHARE * request.num_prompt_tokens
