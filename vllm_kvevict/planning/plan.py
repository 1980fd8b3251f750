"""Decides when a request's entries are evicted. No other module does.

Everything here is a pure function of the plan and a position. That is why the scheduler can free
blocks without waiting for the worker, and why a preempted request replays the same evictions.
"""

import enum
import functools
from dataclasses import dataclass

from vllm_kvevict.cache.kept import POSITION_BYTES, KeptEntries
from vllm_kvevict.cache.sketches import SketchLayout
from vllm_kvevict.planning.protection.spans import Protection
from vllm_kvevict.policies import History
from vllm_kvevict.policies.recall import Recall


class Prefill(enum.Enum):
    """Says whether entries are evicted before the prompt has ended. The values are `kv_prefill`."""

    FULL = "full"
    CHUNKED = "chunked"


class Phase(enum.Enum):
    """Says what a request computes at a position."""

    PREFILL = enum.auto()
    PROBE = enum.auto()
    """A temporary copy of the prompt's end, whose queries score a prefill eviction."""
    DECODE = enum.auto()


@dataclass(frozen=True)
class NextEviction:
    """Describes a request's next eviction, and the steps that lead up to it."""

    previous: int
    """The position of the eviction before it. The first one has the request's start."""
    position: int
    """It follows the step that computes `position - 1`."""
    num_probe_tokens: int
    """The tokens of a question probe, which are computed after `position` and then dropped."""
    num_evicted: int
    """The entries that earlier evictions removed. Until this one, slot = position - this."""
    num_kept: int
    """The entries that it leaves."""
    first_query: int
    """The queries from this position on are needed, if the policy reads any."""
    scores_first: bool
    """Whether a scoring pass has yet to run before it."""
    step_boundary: int
    """The position at which a step must end next: that of the scoring pass, or else `end`."""
    prompt_tokens: int

    @property
    def end(self) -> int:
        """Return the position at which its step ends, after any probe."""
        return self.position + self.num_probe_tokens

    def phase(self, position: int) -> Phase:
        if self.num_probe_tokens and position >= self.position:
            return Phase.PROBE
        return Phase.PREFILL if position < self.prompt_tokens else Phase.DECODE


@dataclass(frozen=True)
class Handover:
    """Describes the last prefill eviction of `kv_handover`, whose survivors a server can send."""

    position: int
    num_kept: int


@dataclass(frozen=True)
class SlotSizes:
    """Says how much fits in a side block: one with a request's queries, metadata or sketches."""

    block_size: int = 16
    slot_bytes: int = 512
    slots_per_query: int = 1
    num_spare_queries: int = 0
    """The part of a query buffer that drafts may overwrite."""
    head_size: int = 128

    @functools.cached_property
    def sketch_layout(self) -> SketchLayout:
        return SketchLayout(self.head_size, self.slot_bytes)

    def blocks_for_queries(self, num_queries: int) -> int:
        return -(-num_queries * self.slots_per_query // self.block_size)

    def slots_for_positions(self, num_entries: int) -> int:
        """Count the slots in which a handover's positions travel."""
        return -(-num_entries * POSITION_BYTES // self.slot_bytes)

    def blocks_for_bytes(self, num_bytes: int) -> int:
        return -(-num_bytes // (self.slot_bytes * self.block_size))


@dataclass(frozen=True)
class Plan:
    """Describes one request's evictions, with every default filled in.

    A prefill eviction falls within the prompt. A decode eviction falls at its end or later, and
    leaves `capacity` entries. Under an `answer_capacity`, the first evicts only from the prompt,
    and the others only from the answer.
    """

    policy: str
    capacity: int
    prompt_tokens: int
    interval: int
    protection: Protection
    num_recent: int = 0
    """The newest entries that the policy keeps, within the room that protection leaves."""
    pool: int = 1
    """`kv_pool`: the width over which the policy pools scores."""
    num_queries: int = 0
    """How many of the newest queries an eviction scores with."""
    history: History = History.NONE
    carries: bool = False
    """Whether the policy takes scores from one eviction to the next."""
    chooses_once: bool = False
    """Whether only the first decode eviction asks the policy. The later ones reuse its scores."""
    unit_starts: tuple[int, ...] = ()
    """Where `kv_units` splits the prompt."""
    answer_capacity: int = 0
    """The part of `capacity` that is the answer's alone, if the prompt is evicted too. The delay is
    no longer than this."""
    prefill: Prefill = Prefill.FULL
    chunk: int = 0
    """In a chunked prefill, how far the cache grows past the capacity."""
    num_probe_tokens: int = 0
    """How many of the prompt's last tokens are computed to score a prefill eviction."""
    handover: Handover | None = None
    sends: bool = False
    """Whether this is the prefill server's part of a request, which ends with the prompt."""
    keep_cached: bool = False
    """Whether the first eviction copies, and so leaves the whole prompt in the prefix cache."""
    delay: int = 0
    """How many output tokens are computed before the first decode eviction."""
    answer_only: bool = False
    """Whether the whole prompt stays, as `kv_answer_capacity` asks."""
    pressure: bool = False
    """Whether the scheduler lengthens the delay until blocks run short."""
    unchunked: "Plan | None" = None
    """Under pressure, the plan with a full prefill, if this one is chunked and need not be."""
    preset: str | None = None
    raised: bool = False
    """Whether protection made the capacity larger than the default."""
    explain: bool = False
    sizes: SlotSizes = SlotSizes()
    num_implicit: int = 0
    """`KeptEntries.num_implicit`"""
    memory_bytes: int = KeptEntries.memory_bytes
    max_unaccumulated: int = 0
    """How many new queries a policy with a history is shown at once."""
    max_unaccumulated_in_prompt: int = 0
    """The same within the prompt, if it is larger. The buffer is then replaced at its end."""
    fetch: int = 0
    """Under `recall`: the entries that each query reads from the host tier."""
    dry_run: bool = False
    """Whether the request keeps its full cache, and is only counted if it would have evicted."""

    @functools.cached_property
    def recalls(self) -> bool:
        return self.policy == Recall.name

    @functools.cached_property
    def max_listed_bytes(self) -> int:
        """Return the most metadata of a head under `recall`. The sketches follow that."""
        return KeptEntries(self.num_implicit, self.max_kept).num_bytes

    @property
    def max_kept(self) -> int:
        """Return the most entries that any eviction leaves."""
        after_chunk = self.prompt_capacity + (self.chunk - self.stride) * bool(self.num_chunks)
        after_handover = self.handover.num_kept if self.handover else 0
        return max(after_chunk, after_handover, self.capacity)

    @property
    def prompt_capacity(self) -> int:
        return self.capacity - self.answer_capacity

    def num_sketch_blocks(self, num_sketches: int) -> int:
        """Count the side blocks of a `recall` request that has evicted that many entries."""
        if num_sketches <= 0:
            return 0
        num_slots = self.sizes.sketch_layout.num_slots(self.max_listed_bytes, num_sketches)
        return -(-num_slots // self.sizes.block_size)

    @property
    def has_memory(self) -> bool:
        return self.accumulates or self.carries

    def buffer_size(self, end: int) -> int:
        """Return the places of the query buffer in a step that ends at this position."""
        if self.max_unaccumulated_in_prompt and end <= self.prompt_tokens:
            return self.max_unaccumulated_in_prompt
        return max(self.num_queries, self.max_unaccumulated) + self.sizes.num_spare_queries

    def num_metadata_blocks(self, num_kept: int, num_with_memory: int) -> int:
        kept = KeptEntries(self.num_implicit, num_kept, num_with_memory, False, self.memory_bytes)
        return self.sizes.blocks_for_bytes(kept.num_bytes)

    def max_side_blocks(self, peak: int, start: int = 0) -> int:
        """Return the most side blocks held from `start` on, if `peak` entries are never passed.

        Under `recall` they grow later, but by then the request holds few entries.
        """
        if self.recalls:
            return self.num_sketch_blocks(max(peak, self.prompt_tokens) - self.prompt_capacity)
        num_kept = self.max_kept
        num_with_memory = peak if self.accumulates else num_kept * self.carries
        for_metadata = self.num_metadata_blocks(num_kept, num_with_memory)
        if self.needs_question:
            num_held = min(self.question_window_end, peak)
            num_listed = num_kept if self.num_prefill_evictions else 0
            for_metadata = max(for_metadata, self.num_metadata_blocks(num_listed, num_held))
        if not self.reads_queries:
            return for_metadata
        return for_metadata + self.sizes.blocks_for_queries(self.buffer_size(start + 1))

    @property
    def accumulates(self) -> bool:
        return self.history is not History.NONE

    @property
    def first_accumulated(self) -> int:
        """Return the first position whose query a policy with a history is shown."""
        return self.prompt_tokens if self.history is History.OUTPUT else 0

    @property
    def reads_queries(self) -> bool:
        return self.accumulates or self.num_queries > 0

    @property
    def stride(self) -> int:
        """Return what a prefill eviction removes: half a chunk, as the question is yet to come."""
        return max(self.chunk // 2, 1)

    @property
    def num_prefill_evictions(self) -> int:
        return self.num_chunks + bool(self.handover)

    @property
    def num_chunks(self) -> int:
        """Count a chunked prefill's evictions. Each leaves more of the prompt than a probe has."""
        if self.prefill is Prefill.FULL:
            return 0
        if self.handover:
            return self._num_strides(self.handover.position - 1)
        return self._num_strides(self.prompt_tokens - self.num_probe_tokens - 1)

    def _num_strides(self, num_tokens: int) -> int:
        return max((num_tokens - self.prompt_capacity - self.chunk) // self.stride + 1, 0)

    @property
    def first_eviction(self) -> int:
        return self.eviction_after(0)

    @functools.cached_property
    def first_decode_eviction(self) -> int:
        after_delay = self.prompt_tokens + self.delay
        if self.prompt_tokens > self.prompt_capacity:
            return after_delay
        return max(after_delay, self.capacity + self.interval)

    @property
    def first_regular_eviction(self) -> int:
        """Return the first of the evictions that leave `capacity`, and follow at each interval."""
        if not self.answer_capacity:
            return self.first_decode_eviction
        return self.prompt_tokens + self.answer_capacity + self.interval

    @property
    def question_window_end(self) -> int:
        """Return where the newest queries are the question's last and the answer's first."""
        return max(self.prompt_tokens + (self.num_queries + 1) // 2, self.num_queries)

    @property
    def needs_question(self) -> bool:
        """Say whether the prompt may be evicted only once the question's queries have scored it."""
        return self.carries and not (self.answer_only or self.chooses_once)

    @property
    def has_scoring_pass(self) -> bool:
        """Say whether the first decode eviction would come too late to see the question.

        The entries are then scored at `question_window_end`, and the scores carried.
        """
        return self.needs_question and self.question_window_end < self.first_decode_eviction

    @property
    def replay(self) -> dict[str, object]:
        """Return the fields that, added to the request's, repeat its evictions without pressure."""
        return {"kv_when": "always", "kv_delay": self.delay, "kv_prefill": self.prefill.value}

    def eviction_after(self, num_tokens: int) -> int:
        """Return the position of the first eviction after `num_tokens`."""
        num_done = self._num_strides(num_tokens)
        if num_done < self.num_chunks:
            return self.prompt_capacity + self.chunk + num_done * self.stride
        if self.handover and num_tokens < self.handover.position:
            return self.handover.position
        if num_tokens < self.first_decode_eviction:
            return self.first_decode_eviction
        first = self.first_regular_eviction
        return first + max((num_tokens - first) // self.interval + 1, 0) * self.interval

    def is_prefill_eviction(self, position: int) -> bool:
        return position < self.prompt_tokens

    def reuses_scores(self, position: int) -> bool:
        """Say whether the eviction at this position needs neither the policy nor any query."""
        return self.chooses_once and position > self.first_decode_eviction

    def evicts_only_answer(self, position: int) -> bool:
        return bool(self.answer_capacity) and position > self.first_decode_eviction

    def next_eviction(self, previous: int = 0, scored: bool = False) -> NextEviction:
        """Return the eviction after the one at `previous`. `scored` leaves out a scoring pass."""
        position = self.eviction_after(previous)
        num_probe_tokens = self.num_probe_tokens if self.is_prefill_eviction(position) else 0
        scores_first = not scored and position == self.first_decode_eviction
        scores_first = scores_first and self.has_scoring_pass
        step_boundary = self.question_window_end if scores_first else position + num_probe_tokens
        first_query = step_boundary - (0 if self.reuses_scores(position) else self.num_queries)
        if self.accumulates:
            first_query = min(first_query, self.first_accumulated)
        return NextEviction(
            previous=previous,
            position=position,
            num_probe_tokens=num_probe_tokens,
            num_evicted=self.num_evicted(previous),
            num_kept=self.num_kept(position),
            first_query=first_query,
            scores_first=scores_first,
            step_boundary=step_boundary,
            prompt_tokens=self.prompt_tokens,
        )

    def num_evicted(self, num_tokens: int) -> int:
        """Count the entries gone once `num_tokens` are computed and any eviction there has run."""
        first = self.first_regular_eviction
        if num_tokens >= first:
            return first - self.capacity + (num_tokens - first) // self.interval * self.interval
        if num_tokens >= self.first_decode_eviction:
            return self.prompt_tokens - self.prompt_capacity
        if self.handover and num_tokens >= self.handover.position:
            return self.handover.position - self.handover.num_kept
        return min(self._num_strides(num_tokens), self.num_chunks) * self.stride

    def num_kept(self, num_tokens: int) -> int:
        return num_tokens - self.num_evicted(num_tokens)

    def peak(self, num_tokens: int) -> int:
        """Return the most entries held on the way to `num_tokens`, which is at least the prompt."""
        first = self.first_decode_eviction
        peak = min(num_tokens, first) - self.num_evicted(first - 1)
        if self.num_chunks:
            peak = max(peak, self.prompt_capacity + self.chunk + self.num_probe_tokens)
        if self.handover:
            num_held = self.handover.position - self.num_chunks * self.stride
            peak = max(peak, num_held + self.num_probe_tokens)
        regular = self.first_regular_eviction
        if self.answer_capacity and num_tokens > first:
            peak = max(peak, min(num_tokens, regular) - self.num_evicted(first))
        if num_tokens > regular:
            peak = max(peak, self.capacity + min(num_tokens - regular, self.interval))
        return peak
