"""Runs a step's tasks through the one pipeline of an eviction: score, budget, select, move.

Under `recall`, what does not survive is sketched before the survivors move.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from vllm_kvevict.cache.kept import KeptEntries, PaddedEntries
from vllm_kvevict.eviction import budgets, scoring
from vllm_kvevict.eviction.footprint import tile_size_beside, tile_size_for_batch
from vllm_kvevict.eviction.task import EvictingRequest, EvictionTask
from vllm_kvevict.kernels import ragged
from vllm_kvevict.kernels.base import Kernels
from vllm_kvevict.kernels.ragged import RaggedBatch
from vllm_kvevict.kernels.task_table import KernelTask, Scorer
from vllm_kvevict.kernels.torch import sketch
from vllm_kvevict.planning.plan import Plan
from vllm_kvevict.policies import Policy
from vllm_kvevict.policies.adakv import AdaKV
from vllm_kvevict.policies.pyramidkv import PyramidKV
from vllm_kvevict.policies.readahead import ReadAhead, ReadAheadEven
from vllm_kvevict.policies.snapkv import SnapKV

COMPILED_SCORERS: dict[type[Policy], Scorer] = {
    SnapKV: Scorer.SNAPKV,
    AdaKV: Scorer.SNAPKV,
    PyramidKV: Scorer.SNAPKV,
    ReadAheadEven: Scorer.READAHEAD,
    ReadAhead: Scorer.READAHEAD,
}
"""Each computes what its class's `score` and `carry` would. A subclass scores for itself."""

Observer = Callable[[EvictionTask, PaddedEntries], None]
"""Sees each eviction's survivors, before the task's request takes them over. The host waits."""
ScoreObserver = Callable[[Sequence[EvictionTask], RaggedBatch], None]
"""Sees each batch once it is scored."""


class Pipeline:
    """Evicts from the layers that its kernels cover."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.layers = kernels.layers
        self.num_heads = math.prod(self.layers.shape)
        self.scratch_bytes = 2**28
        """What one batch may take, unless a single task needs more."""
        self.max_tile_size = self.layers.cache.tile_size
        self.observers: list[Observer] = []
        self.score_observers: list[ScoreObserver] = []

    def new_request(self, plan: Plan, seed: int = 0) -> EvictingRequest:
        assert plan.memory_bytes >= self.kernels.min_memory_bytes
        kept = KeptEntries(plan.num_implicit, memory_bytes=plan.memory_bytes)
        return EvictingRequest(plan, seed, kept)

    def run(self, tasks: Sequence[EvictionTask]) -> None:
        """Do the tasks, updating the cache and each task's request.

        Tasks that a compiled kernel scores form one batch, whatever their policies and lengths,
        and so do those of `recall`, and those that reuse scores. The others are batched by shape,
        and scored by their policies.
        """
        recalling = [task for task in tasks if task.plan.recalls]
        reusing = [task for task in tasks if task.reuses_scores]
        others = [task for task in tasks if not (task.plan.recalls or task.reuses_scores)]
        by_kernel = [task for task in others if self._scorer(task) is not Scorer.POLICY]
        by_policy = [task for task in others if self._scorer(task) is Scorer.POLICY]
        for alike in (recalling, reusing, by_kernel):
            for batch in self._within_scratch(alike):
                self._run_batch(batch)
        tile_size = tile_size_for_batch(self.scratch_bytes, self.layers.cache, self.max_tile_size)
        for batch in scoring.batches(self.layers, by_policy, tile_size):
            self._run_batch(batch)

    def scored(self, tasks: Sequence[EvictionTask]) -> RaggedBatch:
        """List and score the entries of one batch. That changes nothing."""
        batch = RaggedBatch(self.layers, list(map(self._describe, tasks)))
        self.kernels.list_entries(batch)
        if tasks[0].plan.recalls:
            batch.scores.zero_()
        elif tasks[0].reuses_scores:
            scoring.reuse_scores(batch)
        elif self._scorer(tasks[0]) is Scorer.POLICY:
            min_key_floats = scoring.min_key_floats(self.layers, tasks)
            fitting = tile_size_beside(self.scratch_bytes, len(batch.rows), min_key_floats)
            self.layers.cache.tile_size = min(fitting, self.max_tile_size)
            scoring.PolicyBatch(self.kernels, tasks, batch).run()
        else:
            self.kernels.score(batch)
        return batch

    def survivors(self, task: EvictionTask) -> PaddedEntries:
        """Read what a task's eviction has just left. The host waits."""
        after = replace(
            self._describe(task),
            kept=task.survivors,
            last_eviction=task.position,
            end=task.position,
            pages=task.target_pages,
        )
        batch = RaggedBatch(self.layers, [after])
        self.kernels.list_entries(batch)
        return batch.padded()

    def sketches(self, task: EvictionTask) -> tuple[Tensor, Tensor]:
        """Decode the keys and values that a task of `recall` has just left sketched."""
        return sketch.read(self.layers, self._describe(task))

    def _run_batch(self, tasks: Sequence[EvictionTask]) -> None:
        batch = self.scored(tasks)
        for observe in self.score_observers:
            observe(tasks, batch)
        if budgets.needs_counts(tasks[0]):  # such a task is alone
            batch.set_tasks([replace(batch.tasks[0], budget=budgets.from_counts(tasks[0], batch))])
        if any(task.evicts for task in tasks):
            self.kernels.select(batch)
        if tasks[0].plan.recalls:
            self.kernels.sketch(batch)
        self.kernels.move(batch)
        done = batch.tasks
        del batch  # before an observer takes scratch of its own
        for task, described in zip(tasks, done, strict=True):
            self._finish(task, described)

    def _scorer(self, task: EvictionTask) -> Scorer:
        if not self.kernels.can_score:
            return Scorer.POLICY
        return COMPILED_SCORERS.get(type(task.policy), Scorer.POLICY)

    def _within_scratch(self, tasks: Sequence[EvictionTask]) -> Iterator[list[EvictionTask]]:
        """Split tasks into as few batches as the scratch memory allows."""
        batch: list[EvictionTask] = []
        num_bytes = 0
        for task in tasks:
            per_head = ragged.BYTES_PER_ENTRY * task.mean_length + ragged.BYTES_PER_SEGMENT
            size = per_head * self.num_heads
            stands_alone = budgets.needs_counts(task) or (batch and budgets.needs_counts(batch[0]))
            if batch and (stands_alone or num_bytes + size > self.scratch_bytes):
                yield batch
                batch = []
                num_bytes = 0
            batch.append(task)
            num_bytes += size
        if batch:
            yield batch

    def _describe(self, task: EvictionTask) -> KernelTask:
        request = task.request
        plan = task.plan
        return KernelTask(
            kept=request.kept,
            survivors=task.survivors,
            metadata_pages=task.metadata_pages,
            num_heads=self.num_heads,
            last_eviction=request.last_eviction,
            end=task.end,
            pages=task.pages,
            scorer=self._scorer(task),
            num_queries=plan.num_queries,
            buffer_pages=task.buffer.pages,
            buffer_size=task.buffer.size,
            pool=plan.pool,
            prefix=plan.protection.prefix,
            prompt_tokens=plan.prompt_tokens,
            carried_at=request.carried_at,
            evicts=task.evicts,
            position=task.position,
            num_recent=task.num_recent,
            bounds=task.bounds,
            capacity=task.capacity,
            budget=budgets.budget_for(task, self.layers.shape),
            target_pages=task.target_pages,
            host_pages=task.host_pages,
            first_line=self.layers.sketch_layout.first_line(plan.max_listed_bytes),
        )

    def _finish(self, task: EvictionTask, done: KernelTask) -> None:
        request = task.request
        if task.evicts:
            for observe in self.observers:
                observe(task, self.survivors(task))
            request.last_eviction = task.position
            request.quotas = done.budget.quotas
        request.kept = done.survivors
        if task.carries:
            request.carried_at = task.end
