"""How far through its timetable the scheduler has taken a request."""

from dataclasses import dataclass

from vllm_kvevict.planning.timetable import Plan
from vllm_kvevict.planning.values import MAX_TOKENS


@dataclass
class Progress:
    """Begun afresh after a preemption."""

    plan: Plan
    last_cut: int = 0
    """This and the next two repeat `leg`."""
    evicted: int = 0
    due: int = 0
    accumulated: int = 0
    """The first query that the policy has yet to accumulate."""
    most: int = MAX_TOKENS
    """The most tokens that are ever computed for the request."""

    def __post_init__(self) -> None:
        self.accumulated = self.plan.history_from or 0
        self.advance(0)

    def advance(self, cut: int, looked: bool = False) -> None:
        self.leg = leg = self.plan.leg(cut, looked)
        if leg.look and leg.cut > self.most:  # for a cut that cannot come
            self.leg = self.plan.leg(cut, looked=True)
        self.last_cut, self.evicted, self.due = leg.start, leg.evicted, leg.due

    def reserved(self, num_tokens: int) -> int:
        """Blocks for a delay are taken with the prompt's last, or newcomers would get them."""
        if num_tokens < (prompt := self.plan.prompt_tokens):
            return num_tokens
        return max(num_tokens, min(prompt + self.plan.delay, self.most))

    def needs_ring(self, end: int) -> bool:
        """For a step that ends at `end`. A window is not recorded for a cut that cannot come."""
        if (leg := self.leg).first_query is None or end <= leg.first_query:
            return False
        return self.plan.history_from is not None or leg.cut <= self.most
