"""Holds what a worker knows of an evicting request, and what it is to do with it in a step."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vllm_kvevict import policies
from vllm_kvevict.cache.cached_layers import Pages
from vllm_kvevict.cache.kept import KeptEntries
from vllm_kvevict.cache.sketches import SketchLayout
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.planning.plan import Plan
from vllm_kvevict.policies import Policy
from vllm_kvevict.policies.keydiff import KeyDiff

QUERY_FREE_POLICY = KeyDiff.name
"""Scores the prefill evictions of a prompt whose end cannot serve as a probe."""


class TaskKind(enum.Enum):
    """Says how far a task goes. Each kind first accumulates any new queries."""

    ACCUMULATE = enum.auto()
    SCORE = enum.auto()
    """A scoring pass: the policy scores the entries and carries the scores, and all stay."""
    EVICT = enum.auto()


@dataclass
class EvictingRequest:
    """Holds a request's state from one eviction to the next."""

    plan: Plan
    seed: int
    kept: KeptEntries
    last_eviction: int = 0
    """The request holds `kept`, and every position from here on."""
    carried_at: int = 0
    """`Entries.remembered`"""
    quotas: Sequence[int] = ()
    """Those of the last eviction's budget."""

    @property
    def num_evicted_tokens(self) -> int:
        return self.last_eviction - self.kept.mean_count

    @property
    def needs_own_attention(self) -> bool:
        return self.kept.uneven or (self.plan.recalls and self.last_eviction > 0)

    def attention_columns(self, layout: SketchLayout) -> np.ndarray:
        """Return what all its tokens share of `OwnAttention.tokens`."""
        columns = np.zeros(c.TOKEN_WIDTH, np.int64)
        columns[c.TOKEN_CAPACITY] = self.kept.mean_count
        columns[c.TOKEN_NUM_IMPLICIT] = self.kept.num_implicit
        if self.plan.recalls:
            columns[c.TOKEN_NUM_IMPLICIT] = self.kept.mean_count
            columns[c.TOKEN_NUM_SKETCHES] = self.num_evicted_tokens
            columns[c.TOKEN_FIRST_LINE] = layout.first_line(self.plan.max_listed_bytes)
            columns[c.TOKEN_FETCH] = self.plan.fetch
        return columns


@dataclass(frozen=True)
class QueryBuffer:
    pages: Pages
    size: int
    """The query of a position has the place `position % size`."""


@dataclass
class EvictionTask:
    """Holds the scheduler's task for one request, in terms of pages."""

    request: EvictingRequest
    kind: TaskKind
    end: int
    """How many positions have been computed, a probe included."""
    pages: Pages
    target_pages: Pages
    """The survivors go into the leading slots of these."""
    metadata_pages: Pages
    buffer: QueryBuffer
    """It holds the queries of the positions before `end` that the task needs."""
    num_new_queries: int = 0
    """How many of the last of those are to be accumulated."""
    num_probe_tokens: int = 0
    request_id: str = ""
    host_pages: Sequence[int] = ()

    @property
    def plan(self) -> Plan:
        return self.request.plan

    @property
    def evicts(self) -> bool:
        return self.kind is TaskKind.EVICT

    @property
    def position(self) -> int:
        """Return how many of the request's own positions have been computed."""
        return self.end - self.num_probe_tokens

    @property
    def in_prefill(self) -> bool:
        return self.plan.is_prefill_eviction(self.position)

    @property
    def num_added(self) -> int:
        """Count each head's entries since the last eviction."""
        return self.end - self.request.last_eviction

    @property
    def mean_length(self) -> int:
        """Count the entries that a head holds, on average."""
        return self.request.kept.mean_count + self.num_added

    @property
    def capacity(self) -> int:
        """Return what the eviction leaves, or the plan's capacity if the task does not evict."""
        return self.plan.num_kept(self.position) if self.evicts else self.plan.capacity

    @property
    def num_recent(self) -> int:
        """Count the newest entries that stay whatever they score."""
        plan = self.plan
        count = max(plan.num_recent, plan.protection.suffix)
        if plan.evicts_only_answer(self.position):
            return min(count, plan.answer_capacity)
        return max(count, self.position - plan.prompt_tokens) if plan.answer_capacity else count

    @property
    def bounds(self) -> list[int]:
        """Return the starts and ends of the protected spans, in order."""
        if self.plan.evicts_only_answer(self.position):
            return [0, self.plan.prompt_tokens]
        return [bound for span in self.plan.protection.spans for bound in span]

    @property
    def policy(self) -> Policy:
        """Return the policy that scores."""
        lacks_probe = self.plan.num_queries > 0 and not self.plan.num_probe_tokens
        if self.evicts and self.in_prefill and lacks_probe:
            return policies.get(QUERY_FREE_POLICY)
        return policies.get(self.plan.policy)

    @property
    def uneven(self) -> bool:
        """Say whether it leaves uneven counts. Prefill keeps them even, for vLLM's attention."""
        return self.evicts and self.policy.uneven and not self.in_prefill

    @property
    def carries(self) -> bool:
        """Say whether its scores are kept. Not in prefill: the answer may be yet to come."""
        return self.policy.carries and not self.in_prefill

    @property
    def num_queries(self) -> int:
        """Count the newest queries that the task reads."""
        scores = self.kind is not TaskKind.ACCUMULATE and not self.reuses_scores
        return max(self.num_new_queries, self.plan.num_queries * scores)

    @property
    def reuses_scores(self) -> bool:
        return self.plan.reuses_scores(self.position)

    @property
    def survivors(self) -> KeptEntries:
        """Return the request's metadata once the task has run."""
        kept = self.request.kept
        if not self.evicts:
            return replace(kept, num_with_memory=self.mean_length)
        has_memory = self.carries or self.plan.accumulates
        num_with_memory = self.capacity if has_memory else 0
        return replace(
            kept, mean_count=self.capacity, num_with_memory=num_with_memory, uneven=self.uneven
        )
