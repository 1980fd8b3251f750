"""Tracks how far through its plan the scheduler has taken a request."""

from dataclasses import dataclass, replace

from vllm_kvevict.planning.parsers import MAX_TOKENS
from vllm_kvevict.planning.plan import NextEviction, Plan

MAX_RESERVED_TOKENS = 64
"""The most tokens of a delay whose blocks are taken ahead of their step."""


class RequestState:
    """Follows a request whose evictions are all decided. It begins afresh after a preemption."""

    def __init__(self, plan: Plan, max_num_tokens: int) -> None:
        self.plan = plan
        self.max_num_tokens = max_num_tokens
        """The most tokens that are ever computed for the request."""
        self.first_unaccumulated = plan.first_accumulated
        """The first position whose query a policy with a history has yet to see."""
        self.num_drafts = 0
        """Those that vLLM counts as computed but has not verified, the newest step's included."""
        self.sent_boundary: int | None = None
        """Under speculation, the step boundary that the workers know of."""
        peak = max(plan.prompt_tokens, plan.capacity + plan.interval)
        self._max_side_blocks = plan.max_side_blocks(peak, plan.prompt_tokens)
        self._max_side_blocks_in_prompt = plan.max_side_blocks(peak)
        self.buffer_size = 0
        """That of the query buffer that the workers know of, if there is one."""
        self.quiet_until = 0
        """A step that ends before this position needs nothing but slots for its entries."""
        self.is_loading = False
        """Whether its blocks are being filled by another server. It then needs no others."""
        self.advance(0)

    @property
    def max_hit_length(self) -> int:
        """Return where a hit must end: before the first eviction, and any query that is needed."""
        first = self.plan.next_eviction()
        return max(min(first.position, first.end - 1, first.first_query), 0)

    def advance(self, last_eviction: int, scored: bool = False) -> None:
        """Move on to the eviction after this one, or past the scoring pass before it."""
        self.next_eviction = self.plan.next_eviction(last_eviction, scored)
        if self.next_eviction.scores_first and self.next_eviction.position > self.max_num_tokens:
            # The request ends before that eviction, so nothing would use the scores.
            self.next_eviction = self.plan.next_eviction(last_eviction, scored=True)

    @property
    def has_evicted(self) -> bool:
        return self.next_eviction.previous > 0

    def max_side_blocks(self, end: int, in_prompt: bool = False) -> int:
        """Return the most side blocks that the request holds, if it evicts up to this position."""
        if self.plan.recalls:
            return self.plan.num_sketch_blocks(end - self.plan.capacity)
        return self._max_side_blocks_in_prompt if in_prompt else self._max_side_blocks

    def needs_buffer(self, end: int) -> bool:
        """Say whether a step that ends at `end` has queries that must be recorded."""
        eviction = self.next_eviction
        if end <= eviction.first_query or not self.plan.reads_queries:
            return False
        return self.plan.accumulates or eviction.position <= self.max_num_tokens

    def num_buffer_blocks(self, end: int) -> int:
        """Count the blocks of the query buffer, in a step that ends at `end`."""
        if not self.needs_buffer(end):
            return 0
        return self.plan.sizes.blocks_for_queries(self.plan.buffer_size(end))

    def num_metadata_blocks(self, end: int) -> int:
        """Count the blocks that a task at `end` may read or write of the request's metadata."""
        plan = self.plan
        eviction = self.next_eviction
        if plan.recalls and end < eviction.end:
            return plan.num_sketch_blocks(eviction.num_evicted)
        if plan.recalls:
            return self.num_metadata_blocks_after(eviction)
        accumulates = plan.accumulates and end > plan.first_accumulated
        scores = eviction.scores_first and end >= eviction.step_boundary
        num_held = min(end, eviction.end) - eviction.num_evicted
        num_kept = eviction.previous - eviction.num_evicted
        before = plan.num_metadata_blocks(num_kept, num_held if accumulates or scores else 0)
        if end < eviction.end:
            return before
        return max(before, self.num_metadata_blocks_after(eviction))

    def num_metadata_blocks_after(self, eviction: NextEviction) -> int:
        if self.plan.recalls:
            return self.plan.num_sketch_blocks(eviction.position - eviction.num_kept)
        return self.plan.num_metadata_blocks(
            eviction.num_kept, eviction.num_kept * self.plan.has_memory
        )

    def next_event(self, position: int) -> int:
        """Return the first end of a step after `position` that may need a buffer or a task."""
        plan = self.plan
        eviction = self.next_eviction
        if plan.accumulates:
            if position <= max(plan.prompt_tokens, eviction.first_query) or not self.buffer_size:
                return position
            return min(eviction.step_boundary, self.first_unaccumulated + plan.max_unaccumulated)
        if self.needs_buffer(eviction.step_boundary) and not self.buffer_size:
            return min(eviction.first_query + 1, eviction.step_boundary)
        return eviction.step_boundary

    def step_boundary(self, start: int) -> int:
        """Return where a step with drafts from `start` on must end at the latest."""
        return self.next_eviction.step_boundary

    def num_reserved_tokens(self, num_tokens: int) -> int:
        """Return the tokens to allocate for, when `num_tokens` are computed.

        A delay's first blocks are taken with the prompt's last, or newcomers would get them. Under
        pressure they are only kept from newcomers, as those that run may need them first.
        """
        plan = self.plan
        if num_tokens < plan.prompt_tokens or plan.pressure:
            return num_tokens
        reserved = plan.prompt_tokens + min(plan.delay, MAX_RESERVED_TOKENS)
        return max(num_tokens, min(reserved, self.max_num_tokens))

    def restarted(self) -> "RequestState":
        return RequestState(self.plan, self.max_num_tokens)


@dataclass(slots=True)
class Progress:
    """Says where a deferred request stands, for choosing its first eviction."""

    num_verified_tokens: int
    num_tokens: int
    """Its prompt and all tokens generated so far."""
    num_unsure: int
    """So many positions after the verified ones may yet be covered by drafts."""


class DeferredEviction(RequestState):
    """Follows a request that keeps its full cache until there is pressure.

    Its `plan` has an endless delay. Around its prompt's end it records the question's queries.
    If its policy needs the question, it keeps them, and the blocks to score with them: if blocks
    run short later, these say what the question needs.
    """

    def __init__(self, asked: Plan, max_num_tokens: int, max_num_entries: int) -> None:
        self.asked = asked
        """The plan as the front end made it."""
        self.base = asked.unchunked or asked
        """The plan that `activated_plan` adds a delay to."""
        self.max_num_entries = max_num_entries
        """The most that the pool and `--kv-max-capacity` let it hold."""
        self.recorded_positions = _positions_to_record(self.base)
        super().__init__(replace(self.base, delay=MAX_TOKENS), max_num_tokens)
        self.min_first_eviction = self.base.first_decode_eviction
        self._num_standing_blocks = self._count_side_blocks(max_num_tokens)

    @property
    def max_hit_length(self) -> int:
        if self.recorded_positions:
            return min(super().max_hit_length, self.recorded_positions.start)
        return super().max_hit_length

    def num_side_blocks(self, end: int) -> int:
        """Count them in a step that ends at `end`. Past the question, few policies' change."""
        if end <= self.recorded_positions.stop or self.plan.accumulates:
            return self._count_side_blocks(end)
        return self._num_standing_blocks

    def _count_side_blocks(self, end: int) -> int:
        return self.num_buffer_blocks(end) + self.num_metadata_blocks(end)

    def _holds_question(self, end: int) -> bool:
        return self.base.needs_question and end > self.recorded_positions.start

    def needs_buffer(self, end: int) -> bool:
        if end - 1 in self.recorded_positions or self._holds_question(end):
            return True
        return super().needs_buffer(end)

    def num_metadata_blocks(self, end: int) -> int:
        if self._holds_question(end):
            return self.plan.num_metadata_blocks(0, self.base.question_window_end)
        return super().num_metadata_blocks(end)

    def next_event(self, position: int) -> int:
        recorded = self.recorded_positions
        if position < recorded.stop:
            return recorded.stop if self.buffer_size else recorded.start + 1
        return super().next_event(position)

    def step_boundary(self, start: int) -> int:
        if start < self.recorded_positions.stop:
            return self.recorded_positions.stop
        return self.next_eviction.step_boundary

    def restarted(self) -> "DeferredEviction":
        return DeferredEviction(self.asked, self.max_num_tokens, self.max_num_entries)

    def earliest_eviction(self, progress: Progress) -> int:
        """Return the earliest position at which to evict.

        That is after a full window of queries is recorded, and after all tokens generated so far,
        so that a replay gives the same output.
        """
        verified = progress.num_verified_tokens
        is_recording = verified <= self.recorded_positions.stop
        num_to_record = 1 if is_recording else max(self.base.num_queries, 1)
        ready = verified + progress.num_unsure + num_to_record
        return max(ready, progress.num_tokens, self.min_first_eviction)

    def activated_plan(self, progress: Progress) -> Plan:
        """Return the plan whose first decode eviction falls as early as it still can."""
        position = self.earliest_eviction(progress)
        if position == self.base.first_decode_eviction:
            return self.base
        return replace(self.base, delay=position - self.base.prompt_tokens)


def _positions_to_record(plan: Plan) -> range:
    """Return the positions around the prompt's end whose queries a deferred request records."""
    if plan.needs_question:
        num_queries = max(plan.num_queries, 1)
        first_use = min(plan.first_decode_eviction, plan.question_window_end)
        last_use = plan.question_window_end
    else:
        num_queries = plan.num_queries
        first_use = plan.first_decode_eviction
        last_use = plan.prompt_tokens + num_queries
    if not num_queries or plan.accumulates or first_use > last_use:
        return range(0)
    return range(first_use - num_queries, last_use)
