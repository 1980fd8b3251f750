"""What a worker knows of an evicting request: what it holds, and what is to be done with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from vllm_kvevict import policies
from vllm_kvevict.planning.timetable import Plan
from vllm_kvevict.policies import Policy

BLIND_POLICY = "keydiff"
"""Scores the early chunks of a prompt whose end cannot be used as a probe. It needs no query."""

Pages = Sequence[Sequence[int]]
"""A request's page table in each KV cache group."""


@dataclass
class Held:
    """What a request kept at its last cut: `[layers, kv_heads, tokens]`, oldest first."""

    plan: Plan
    seed: int = 0
    cut: int = 0
    positions: Tensor | None = None
    rows: Tensor | None = None
    memory: Tensor | None = None
    """Also covers entries added since the cut, as far as the policy has accumulated."""
    fixed: Tensor | None = field(default=None, repr=False)
    """`[positions]`: whether each is in a protected span. The last is always false."""

    def counts(self) -> Tensor:
        """`[layers, kv_heads]`"""
        assert self.positions is not None
        return (self.positions >= 0).sum(-1)

    @property
    def num_kept(self) -> int:
        return self.plan.kept(self.cut)


@dataclass
class PagedTask:
    """The scheduler's task for one request, in pages and query rows: accumulate, cut, or both."""

    held: Held
    end: int
    """Positions computed so far, a probe included."""
    pages: Pages
    query_rows: Sequence[int]
    """Where the newest queries were recorded, oldest first."""
    cut: int = 0
    targets: Pages | None = None
    """The pages that hold the survivors, if not the leading ones of `pages`."""
    request_id: str = ""
    new_queries: int | None = None
    """How many of the last of `query_rows` are to be accumulated, if not all."""

    @property
    def num_entries(self) -> int:
        return self.held.num_kept + self.end - self.held.cut

    @property
    def capacity(self) -> int:
        """The entries that the cut leaves, or the plan's capacity if there is none."""
        return self.held.plan.kept(self.cut) if self.cut else self.held.plan.capacity

    @property
    def policy(self) -> Policy:
        """The one that scores."""
        plan = self.held.plan
        blind = self.cut and plan.is_early(self.cut) and plan.num_queries and not plan.probe
        return policies.get(BLIND_POLICY if blind else plan.policy)

    @property
    def uneven(self) -> bool:
        """Counts stay even while the prompt is read, so that stock attention reads it."""
        return self.policy.uneven and not self.held.plan.is_early(self.cut)

    def shape(self) -> tuple[object, ...]:
        """Tasks of one shape run as one batch."""
        held, plan = self.held, self.held.plan
        sizes = [t.shape if t is not None else None for t in (held.positions, held.memory)]
        ending = (self.end - self.cut if self.cut else None, self.uneven, self.targets is None)
        counts = (self.num_entries, len(self.query_rows), self.new_queries, len(self.pages[0]))
        policy = (plan.policy, self.policy.name, plan.num_queries, plan.pool)
        return (*policy, self.capacity, *sizes, *ending, *counts)
