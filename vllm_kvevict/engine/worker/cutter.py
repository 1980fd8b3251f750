"""Runs the scheduler's tasks, and remembers what each request kept."""

from collections.abc import Callable, Sequence

from vllm_kvevict.cut.compaction import Compactor
from vllm_kvevict.cut.state import Held, PagedTask
from vllm_kvevict.engine.messages import Task
from vllm_kvevict.engine.worker.stopwatch import Stopwatch


class Cutter:
    def __init__(self, compactor: Compactor, block_size: int) -> None:
        self.compactor, self.block_size = compactor, block_size
        self.stopwatch = Stopwatch(compactor.cache.device)
        self.held: dict[str, Held] = {}

    def run(self, tasks: Sequence[Task], rows: Callable[[Task], list[int]]) -> list[PagedTask]:
        """`rows` says where a task's queries were recorded."""
        paged = [
            PagedTask(
                self.held[task.request_id],
                task.end,
                self._pages(task.blocks),
                rows(task),
                task.cut,
                task.targets and self._pages(task.targets),
                task.request_id,
                task.new_queries,
            )
            for task in tasks
        ]
        with self.stopwatch.lap():
            self.compactor.run(paged)
        return paged

    def _pages(self, blocks: list[list[int]]) -> list[list[int]]:
        """A backend may split each of the scheduler's blocks into several pages."""
        split = self.block_size // self.compactor.cache.page_size
        return [[block * split + i for block in group for i in range(split)] for group in blocks]
