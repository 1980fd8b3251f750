"""Hands the scheduler's tasks to the pipeline, and remembers what each request kept."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vllm_kvevict.engine.messages import Blocks, Buffer, Task, Transfer
from vllm_kvevict.engine.worker.recorder import QueryRecorder
from vllm_kvevict.eviction import handover
from vllm_kvevict.eviction.pipeline import Pipeline
from vllm_kvevict.eviction.task import EvictingRequest, EvictionTask, QueryBuffer
from vllm_kvevict.planning.planner import MAX_BUFFER_SLOTS


class EvictionRunner:
    """Serves one `LayerGroup`. It turns the scheduler's blocks into its backend's pages."""

    def __init__(
        self, pipeline: Pipeline, block_size: int, max_num_seqs: int, max_buffer_size: int
    ) -> None:
        self.pipeline = pipeline
        self.block_size = block_size
        layers = pipeline.layers
        num_slots = max(max_buffer_size * layers.queries.layout.slots_per_query, MAX_BUFFER_SLOTS)
        num_pages = num_slots // layers.cache.page_size + 1
        self.recorder = QueryRecorder(pipeline.kernels, max_num_seqs, num_pages)
        self.requests: dict[str, EvictingRequest] = {}
        self.explained = defaultdict[str, list[Tensor]](list)
        """For `kv_explain`, until the scheduler asks: how many heads kept each prompt token."""

    def start_recording(self, req_index: int, buffer: Buffer) -> None:
        self.recorder.start(req_index, self.pages(buffer.blocks), buffer.size)

    def clear(self, blocks: list[int]) -> None:
        layers = self.pipeline.layers
        layers.cache.clear(layers.upload(self.pages([blocks])[0]))

    def run(self, tasks: Sequence[Task]) -> None:
        eviction_tasks = list(map(self._translate, tasks))
        self.pipeline.run(eviction_tasks)
        for task, eviction_task in zip(tasks, eviction_tasks, strict=True):
            if task.explains:
                self.explained[task.request_id].append(self._count_holders(eviction_task))

    def send(self, transfer: Transfer) -> None:
        """Put the positions of a handover's survivors where the connector will find them."""
        kept = self.requests[transfer.request_id].kept
        if kept.num_listed:
            pages = map(self.pages, (transfer.blocks, transfer.metadata_blocks))
            handover.write_positions(self.pipeline.layers, kept, *pages)

    def receive(self, transfer: Transfer) -> None:
        """Bring a new request to where the prefill server's handover left it."""
        request = self.requests[transfer.request_id]
        assert request.plan.handover
        request.last_eviction = request.plan.handover.position
        request.kept = replace(request.kept, mean_count=request.plan.handover.num_kept)
        if request.kept.num_listed:
            pages = map(self.pages, (transfer.blocks, transfer.metadata_blocks))
            handover.read_positions(self.pipeline.layers, request.kept, *pages)

    def take_explanation(self, request_id: str) -> Tensor:
        """Return the oldest of a request's `explained`."""
        holders = self.explained[request_id].pop(0)
        if not self.explained[request_id]:
            del self.explained[request_id]
        return holders

    def pages(self, blocks: Blocks) -> Blocks:
        """Return the pages of these blocks. A backend may split each block into several."""
        split = self.block_size // self.pipeline.layers.cache.page_size
        if split == 1:
            return blocks
        return [[block * split + i for block in group for i in range(split)] for group in blocks]

    def _translate(self, task: Task) -> EvictionTask:
        return EvictionTask(
            request=self.requests[task.request_id],
            kind=task.kind,
            end=task.end,
            pages=self.pages(task.blocks),
            target_pages=self.pages(task.target_blocks),
            metadata_pages=self.pages(task.metadata_blocks),
            buffer=QueryBuffer(self.pages(task.buffer.blocks), task.buffer.size),
            num_new_queries=task.num_new_queries,
            num_probe_tokens=task.num_probe_tokens,
            request_id=task.request_id,
            host_pages=task.host_pages,
        )

    def _count_holders(self, task: EvictionTask) -> Tensor:
        """Count, for each prompt token, the heads that kept it. The host waits."""
        length = task.plan.prompt_tokens
        positions = self.pipeline.survivors(task).positions
        return torch.bincount(positions[positions >= 0], minlength=length)[:length]
