"""Hands out the pages of the host tier. A `recall` request evicts only into pages that it holds."""

from collections.abc import Sequence

from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request

from vllm_kvevict.cache.host_tier import HOST_PAGE_SIZE
from vllm_kvevict.engine.scheduler.request_state import RequestState
from vllm_kvevict.planning.plan import Plan

TOKENS_AHEAD = 1024
"""A request begins with pages for so many more tokens, so that few wait halfway through."""


class HostPages:
    def __init__(self, host_tokens: int) -> None:
        self.num_pages = host_tokens // HOST_PAGE_SIZE
        self.free = list(range(self.num_pages))[::-1]
        """A stack, so that a CPU's memory is touched only as far as it was ever needed."""
        self.held: dict[str, list[int]] = {}
        self.stalled: set[str] = set()
        """The running requests that found no page for their eviction, in the newest step."""
        self.refused: set[str] = set()
        """The others that had to wait for pages in it."""

    @property
    def num_spare(self) -> int:
        """Count those that a request may begin with. Those under way come first."""
        return 0 if self.stalled else len(self.free)

    def num_to_begin(self, plan: Plan, position: int, max_num_tokens: int) -> int:
        """Count the pages with which a request begins to evict, once it is at this position."""
        if not plan.recalls:
            return 0
        count = min(position + TOKENS_AHEAD, max_num_tokens) - plan.capacity
        return min(cdiv(count, HOST_PAGE_SIZE), self.num_pages)

    def take(self, request_id: str, count: int) -> bool:
        """Let a request hold that many pages, or return false and change nothing."""
        num_missing = count - len(self.held.get(request_id, ()))
        if num_missing > len(self.free):
            return False
        for _ in range(num_missing):
            self.held.setdefault(request_id, []).append(self.free.pop())
        return True

    def allows(self, request_id: str, state: RequestState, end: int) -> bool:
        """Take what a step that ends here needs. Without it, the request must sit the step out."""
        eviction = state.next_eviction
        count = cdiv(eviction.position - eviction.num_kept, HOST_PAGE_SIZE)
        if end < eviction.end or self.take(request_id, count):
            return True
        self.stalled.add(request_id)
        return False

    def deadlocked(self, running: Sequence[Request]) -> list[Request]:
        """Return the running requests that hold pages, if all of them wait for more."""
        holders = [r for r in running if r.request_id in self.held] if self.stalled else []
        return holders if all(r.request_id in self.stalled for r in holders) else []

    def begin_step(self) -> None:
        self.stalled.clear()
        self.refused.clear()

    def release(self, request_id: str) -> None:
        """Free a request's pages at once. As with blocks, only a later step can write to them."""
        self.free += reversed(self.held.pop(request_id, ()))
        self.stalled.discard(request_id)
        self.refused.discard(request_id)
