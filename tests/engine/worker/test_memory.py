"""What the plugin takes beside the entries, by count at real models' sizes."""

import statistics
from dataclasses import replace

import pytest
import torch

from tests.support import counting, pipelines
from tests.support.counting import MODELS, Model
from tests.support.traffic import BLOCK, POOL, Job, Server, text
from vllm_kvevict import policies
from vllm_kvevict.engine.messages import metadata_of
from vllm_kvevict.engine.worker import pool_size
from vllm_kvevict.engine.worker.eviction_runner import EvictionRunner
from vllm_kvevict.eviction import budgets


@pytest.mark.parametrize("name", ["Llama-3.1-8B", "Llama-3.3-70B, TP=2", "Llama-3.3-70B, TP=4"])
def test_real_models_lose_little_of_their_pool(name):
    assert MODELS[name].share_lost <= 0.01
    assert MODELS[name].share_lost_at(4096) <= 0.025


@pytest.mark.parametrize("policy", policies.registry())
def test_the_reserve_covers_the_most_expensive_evictions_and_little_more(policy):
    """Llama-8B's layers, but four of them. `benchmarks.memory` counts whole models."""
    model = Model(8e9, 4, 32, 8, 4096, 14336, 131072)
    needed = counting.max_scratch(model, [policy])
    assert needed <= model.scratch_bytes
    assert policy != "restkv" or model.scratch_bytes < 1.5 * needed


def test_the_reserve_covers_the_metrics_of_many_query_heads():
    model = MODELS["Qwen3-32B"]
    pipeline = model.pipeline(model.pool_tokens)
    assert counting.count_scratch(pipeline, model.plan("restkv", 512, 64)) <= model.scratch_bytes


@pytest.mark.parametrize(("kernels", "policy"), [("numba", "outsider"), ("torch", "snapkv")])
def test_the_reserve_covers_what_torch_sorts(kernels, policy):
    """On real tensors, as it reads its counts. There are so many layers that sorting takes most."""
    length = 4096
    model = Model(0, 96, 2, 2, 32, 32, length, head_size=16)
    pipeline = model.pipeline(3 * length, kernels, "cpu")
    pipeline.kernels.ops.attention_sum = lambda queries, rows, *_: torch.rand(rows.shape)
    with pipelines.outside_policies():
        needed = counting.count_scratch(pipeline, model.plan(policy, length, length * 8 // 9))
    reserve = replace(model.footprint, sorts_in_torch=policy == "outsider").scratch_bytes(length)
    assert reserve / 3 < needed <= reserve


def test_only_another_packages_uneven_policy_needs_room_to_sort():
    assert not budgets.any_policy_needs_sorting()
    with pipelines.outside_policies():
        assert budgets.any_policy_needs_sorting()


def test_a_device_that_is_too_full_says_what_took_its_memory():
    ours = MODELS["Qwen3-32B"].footprint
    with pytest.raises(ValueError, match=r"needs 2\d\d MiB .* only 100 MiB"):
        pool_size.pool_bytes(ours, 100 << 20, headroom=0)


@pytest.mark.parametrize(
    "server", [{"capacity": 1024, "protect_roles": "system"}, {"preset": "lossy"}]
)
def test_500_requests_on_one_system_prompt_take_no_memory_that_the_scheduler_does_not_count(
    tiny, server
):
    """The worker's pipeline does each step's tasks on meta tensors, at Llama-8B's sizes."""
    model = MODELS["Llama-3.1-8B"]
    pipeline = model.pipeline(POOL)
    runner = EvictionRunner(pipeline, BLOCK, 1, 32)
    counter = counting.ByteCounter()
    at_once = []

    def work(server, output):
        step = metadata_of(output)
        for request_id, plan in step.started.items():
            runner.requests[request_id] = pipeline.new_request(plan)
        for request_id, plan in step.activated.items():
            runner.requests[request_id].plan = plan
        with counting.listing_kernels(), counter:
            runner.run(step.tasks)
        assert counter.peak <= model.scratch_bytes and not counter.live
        for task in step.tasks:
            stored = len(task.metadata_blocks[0]) * BLOCK * pipeline.layers.cache.slot_bytes
            assert runner.requests[task.request_id].kept.num_bytes <= stored <= 2 * BLOCK * 512
        at_once.append(sum(map(server.scheduler.table.has_evicted, output.num_scheduled_tokens)))

    system = text(8192)
    jobs = [Job(system + text(1024), 100, system=len(system)) for _ in range(500)]
    Server(tiny(), server).run(jobs, work)
    assert max(at_once) > 250


@pytest.mark.parametrize("capacity", [256, 1024])
@pytest.mark.slow
def test_nearly_as_many_requests_run_as_their_entries_alone_would_allow(tiny, capacity):
    counts = []
    fields = {"kv_capacity": capacity, "kv_policy": "readahead"}
    jobs = [Job(text(1100 + i % 7), 500, fields=fields) for i in range(1100)]
    Server(tiny(), {}).run(jobs, lambda _, output: counts.append(len(output.num_scheduled_tokens)))
    allowed = min(POOL // (capacity * 9 // 8), 1024)
    assert statistics.mean(counts[300:420]) >= 0.85 * allowed
