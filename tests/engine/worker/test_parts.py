"""The evictor's parts, each without an engine."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import pipelines
from vllm_kvevict.engine.messages import Buffer, Task
from vllm_kvevict.engine.worker.addressing import Addressing
from vllm_kvevict.engine.worker.batch import Batch
from vllm_kvevict.engine.worker.eviction_runner import EvictionRunner
from vllm_kvevict.engine.worker.recorder import QueryRecorder
from vllm_kvevict.eviction.task import QueryBuffer, TaskKind
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.base import AttentionSizes, backend
from vllm_kvevict.kernels.numba.own_attention import NumbaOwnAttention
from vllm_kvevict.planning.plan import Plan
from vllm_kvevict.planning.protection.spans import Protection

CPU = torch.device("cpu")
PLAN = Plan("streaming", 8, 20, 4, Protection())
BATCH = Batch(["evicted", "plain"], np.array([2, 0]), np.array([20, 3]), np.array([1, 3]))
TABLE = torch.tensor([[7, 8, 9], [4, 5, 6]])


def evicted(plan):
    """A request after its first eviction, and its pipeline."""
    pipeline = pipelines.pipeline(pipelines.plain_cache([torch.randn(10, 2, 4, 8)]))
    request = pipeline.new_request(plan)
    pipeline.run([pipelines.eviction(request, 20, [range(5)], [[8]], buffer=QueryBuffer([[9]], 2))])
    return request, pipeline


def test_addressing_shifts_slots_and_lengths_of_evicted_requests_alone():
    addressing = Addressing(3, 8, None, CPU)
    slots = torch.full((6,), -1)
    addressing.update(2, evicted(PLAN)[0])
    addressing.redirect(BATCH, [(TABLE, slots)], 4)
    assert slots.tolist() == [9 * 4, 4 * 4 + 3, 5 * 4, 5 * 4 + 1, -1, -1]
    assert addressing.lengths.num_hidden[:3].tolist() == [12, 0, 0]
    addressing.lengths.add_group("one that never asks")
    assert addressing.lengths.bypassed
    addressing.reset()
    assert not addressing.lengths.num_hidden.any() and not addressing.lengths.bypassed


def test_addressing_hands_an_uneven_requests_tokens_to_the_uneven_kernel():
    request, pipeline = evicted(replace(PLAN, policy="adakv", num_queries=2))
    uneven = NumbaOwnAttention(pipeline.layers, AttentionSizes(8, 3, 32))
    addressing = Addressing(3, 8, uneven, CPU)
    addressing.update(2, request)
    addressing.redirect(BATCH, [(TABLE, torch.zeros(4, dtype=torch.int64))], 4)
    columns = [c.TOKEN, c.TOKEN_REQ_INDEX, c.TOKEN_CAPACITY, c.TOKEN_NUM_ADDED]
    assert uneven._tokens[:, columns].tolist() == [[0, 2, 8, 1]]
    assert addressing.lengths.num_hidden[:2].tolist() == [20, 0]


@pytest.mark.parametrize("name", ["torch", "numba"])
def test_the_recorder_keeps_a_requests_newest_queries_and_no_others(name):
    cache = pipelines.plain_cache([torch.zeros(5, 1, 2, 2)])
    layers = pipelines.cached_layers(cache, group=1)
    recorder = QueryRecorder(backend(name)(layers), 3, 2)
    recorder.start(2, [[3, 1]], 4)

    def step(start, end):
        counts = np.array([2, end - start])
        batch = Batch(["other", "a"], np.array([0, 2]), np.array([50, start]), counts)
        recorder.expect(batch)
        layers.queries.record(0, torch.tensor(batch.positions).float().view(-1, 1, 1))
        recorder.reset()
        places = torch.arange(end - 4, end)[None] % 4
        found = layers.queries.read(
            slice(None), slice(None), layers.page_tables([[[3, 1]]]), places
        )
        return found.flatten().tolist()

    assert step(0, 7) == [3, 4, 5, 6]
    assert step(7, 8) == [4, 5, 6, 7]
    recorder.stop(2)
    assert step(8, 12) == [4, 5, 6, 7]
    assert not cache.flat.view(5, -1)[[0, 2, 4]].any()


def test_the_eviction_runner_splits_blocks_into_pages():
    pool = torch.arange(72.0).view(1, 18, 1, 4, 1).repeat(1, 1, 1, 1, 2)  # each slot's number
    pipeline = pipelines.pipeline(pipelines.plain_cache(pool.unbind()))
    runner = EvictionRunner(pipeline, block_size=8, max_num_seqs=1, max_buffer_size=1)
    runner.requests["a"] = pipeline.new_request(PLAN)
    runner.run([Task("a", TaskKind.EVICT, 20, [[1, 2, 3]], [[5]], [[7, 8]], Buffer([[]], 0))])
    assert pool[0, 10:12, ..., 0].flatten().tolist() == [8, 9, 10, 11, 24, 25, 26, 27]
