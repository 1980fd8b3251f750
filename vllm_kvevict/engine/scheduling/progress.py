"""How far through its timetable the scheduler has taken a request."""

from dataclasses import dataclass

from vllm_kvevict.planning.timetable import Plan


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

    def __post_init__(self) -> None:
        self.accumulated = self.plan.history_from or 0
        self.advance(0)

    def advance(self, cut: int) -> None:
        self.leg = leg = self.plan.leg(cut)
        self.last_cut, self.evicted, self.due = leg.start, leg.evicted, leg.due
