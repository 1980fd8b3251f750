"""What a policy must provide."""

import enum
from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from vllm_kvevict.policies.entries import Entries


class History(enum.Enum):
    """Which queries `Policy.accumulate` is shown."""

    NONE = enum.auto()
    OUTPUT = enum.auto()
    ALL = enum.auto()


class Policy(ABC):
    """A policy only scores. Protection, selection and moving memory happen elsewhere.

    One instance serves all requests, so it holds no state of its own.
    """

    name: ClassVar[str]
    summary: ClassVar[str] = ""
    window: ClassVar[int] = 0
    """The default `kv_window`: that many recent entries are kept whatever they score."""
    pool: ClassVar[int] = 1
    """The default `kv_pool`."""
    delay: ClassVar[int] = 0
    """The default `kv_delay`."""
    history: ClassVar[History] = History.NONE
    uneven: ClassVar[bool] = False
    """Whether `counts` shares the budget out."""
    across_layers: ClassVar[bool] = False
    """Whether `counts` moves budget between layers, not only between a layer's heads."""
    by_stage: ClassVar[bool] = False
    """Whether `counts` may do that among the layers of one pipeline stage alone."""
    carries: ClassVar[bool] = False
    """Whether `carry` takes something of the scores from cut to cut. Not with `history`."""
    per_head_metric: ClassVar[bool] = False
    """Whether `score` needs each query head's `Entries.output_metric`, which MLA lacks."""

    def default_window(self, capacity: int) -> int:
        """`window`, unless it depends on the capacity."""
        return self.window

    def recent(self, window: int) -> int:
        """How many of the window's newest entries stay whatever they score."""
        return window

    def num_queries(self, window: int) -> int:
        """How many of the newest queries `score` reads: 0, or at most `max(window, 1)`."""
        return 0

    @abstractmethod
    def score(self, entries: Entries) -> Tensor:
        """`[requests, layers, kv_heads, tokens]`, or broadcastable to it. The highest stay."""

    def accumulate(self, entries: Entries) -> Tensor:
        """The new `entries.memory`, given the queries since the last call. For `history`."""
        raise NotImplementedError

    def carry(self, entries: Entries, scores: Tensor) -> Tensor:
        """The new `entries.memory`, given what `score` just returned. For `carries`."""
        raise NotImplementedError

    def counts(self, ranked: Tensor, capacity: int) -> Tensor:
        """How many entries each head keeps, `[requests, layers, kv_heads]`. For `uneven`.

        `ranked` holds each head's scores, best first: `inf` where an entry must stay and `-inf`
        where there is none. A request's counts must average `capacity`.
        """
        raise NotImplementedError
