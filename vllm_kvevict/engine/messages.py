"""What the front end tells the scheduler, and what the scheduler tells the workers."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from vllm_kvevict.cut.footprint import SPILL_ROWS as SPILL_ROWS
from vllm_kvevict.planning.timetable import Plan

PLAN = "kvevict_plan"


def attach_plan(params: Any, plan: Plan | None) -> None:
    """Replace whatever `extra_args` holds under our key: a client must not write its own plan."""
    if plan or PLAN in (params.extra_args or ()):
        others = {k: v for k, v in (params.extra_args or {}).items() if k != PLAN}
        params.extra_args = others | ({PLAN: msgspec.to_builtins(plan)} if plan else {})


def plan_of(params: Any) -> Plan | None:
    fields = (params.extra_args or {}).get(PLAN) if params is not None else None
    return None if fields is None else msgspec.convert(fields, Plan)


@dataclass
class Task:
    """Work on one request after the step's forward pass."""

    request_id: str
    start: int
    end: int
    """The step computes positions `[start, end)`, a probe included."""
    first_query: int
    """The queries from here to `end` are needed."""
    blocks: list[list[int]]
    """The request's blocks in each evicting group."""
    cut: int = 0
    """0 if the queries are only to be accumulated."""
    targets: list[list[int]] | None = None
    spill: int | None = None
    """The first spill row for this step's queries, if they overflow the request's ring."""
    returns_ring: bool = False
    """The ring is no longer the request's after this task."""


@dataclass
class Step:
    """Rides on `SchedulerOutput`. Empty on an ordinary decode step."""

    started: dict[str, Plan] = field(default_factory=dict)
    """Requests that begin, or begin again after a preemption."""
    replaced: list[str] = field(default_factory=list)
    """Requests whose `new_block_ids` are their whole tables, not additions."""
    tasks: list[Task] = field(default_factory=list)
    rings: dict[str, int] = field(default_factory=dict)
    """The query rings that are lent from this step on."""
