"""Pressure at a GPU's sizes: never worse than stock vLLM, and nobody takes more than a share."""

from unittest import mock

import pytest

from tests.support.traffic import BLOCK, POOL, Job, Server, agents, burst, text
from vllm_kvevict.engine.messages import metadata_of
from vllm_kvevict.engine.scheduler import pressure
from vllm_kvevict.engine.scheduler.request_state import DeferredEviction
from vllm_kvevict.eviction.task import TaskKind

AUTO = {"preset": "auto"}
LOSSY = {"preset": "lossy"}


def agents_beside_bursts(documents, seed):
    bursts = (burst(documents, 8000, 100, start=200 + 800 * i) for i in range(4))
    return agents(6, 4, 50_000, 800, seed) + [job for each in bursts for job in each]


@pytest.mark.parametrize(
    ("documents", "seed"),
    [(40, 4), (12, 4), (12, 5), (20, 4), (20, 5)],
)
@pytest.mark.slow
def test_agents_beside_bursts_compute_no_more_prefill_than_under_stock(tiny, documents, seed):
    stock, auto, lossy = (
        Server(tiny(), kvevict).run(agents_beside_bursts(documents, seed))
        for kvevict in (None, AUTO, LOSSY)
    )
    assert max(auto.prefill, lossy.prefill) <= 1.03 * stock.prefill
    assert lossy.evicted or documents < 40


def test_no_request_is_evicted_while_one_of_lower_priority_could_be(tiny):
    """The urgent requests are the larger, so they would free most."""
    deferred_before = set()

    def watch(server, output):
        scheduler = server.scheduler
        deferred = {
            r
            for r in scheduler.running
            if type(scheduler.table.states[r.request_id]) is DeferredEviction
        }
        could_be = [r.priority for r in deferred if scheduler.pressure.forecast.gain(r) > 0]
        activated = deferred_before.intersection(scheduler.running) - deferred
        assert all(request.priority >= max(could_be, default=0) for request in activated)
        deferred_before.clear()
        deferred_before.update(deferred)

    jobs = burst(6, 40_000, 600) + burst(80, 8000, 400, gap=4, start=50, priority=1)
    server = Server(tiny(), LOSSY, scheduling_policy="priority").run(jobs, watch)
    assert len(server.evicted) > 10 and {job.priority for job in server.evicted} == {1}


def test_where_prefill_is_the_limit_nobody_is_evicted(tiny):
    stock, lossy = (Server(tiny(), each).run(burst(100, 20_000, 40)) for each in (None, LOSSY))
    assert not lossy.evicted and lossy.steps <= 1.01 * stock.steps


def test_where_blocks_are_the_limit_evictions_shorten_the_run(tiny):
    stock, lossy = (Server(tiny(), each).run(burst(100, 8000, 300)) for each in (None, LOSSY))
    assert lossy.steps < 0.75 * stock.steps and not lossy.preemptions


def test_beside_many_requests_a_refusal_stands_but_the_run_is_hardly_longer(tiny, monkeypatch):
    def run(requests_per_step):
        monkeypatch.setattr(pressure, "REQUESTS_PER_STEP", requests_per_step)
        server = Server(tiny(), LOSSY, POOL // 8)
        counts = server.scheduler.pressure
        counts._headroom_of = mock.Mock(wraps=counts._headroom_of)
        server.run(burst(400, 330, 300))
        return server.steps, counts._headroom_of.call_count

    steps, visits = run(32)
    steps_if_recounted, visits_if_recounted = run(10**6)
    assert visits < 0.8 * visits_if_recounted and steps <= 1.02 * steps_if_recounted


def test_in_a_short_pool_no_eviction_lacks_its_question(tiny):
    scored = set()
    buffer_from = {}

    def watch(server, output):
        step = metadata_of(output)
        for request_id in output.preempted_req_ids:
            scored.discard(request_id)
        for request_id in step.buffers:
            end = server.scheduler.requests[request_id].num_computed_tokens
            buffer_from[request_id] = end - output.num_scheduled_tokens[request_id]
        for task in step.tasks:
            question_end = len(server.job(task.request_id).prompt)
            if buffer_from[task.request_id] <= task.end - 32 < question_end <= task.end:
                scored.add(task.request_id)
            assert task.kind is not TaskKind.EVICT or task.request_id in scored

    server = Server(tiny(), LOSSY, pool=100_000).run(burst(200, 1000, 300), watch)
    assert len(server.evicted) > 16


@pytest.mark.parametrize("when", ["always", "pressure"])
def test_no_request_holds_blocks_beyond_its_next_step_and_64_tokens(tiny, when):
    def watch(server, output):
        for request in server.scheduler.running:
            held = server.scheduler.managers[0].req_to_blocks[request.request_id]
            assert (len(held) - 1) * BLOCK < request.num_computed_tokens + 64

    fields = {"kv_when": when, "kv_delay": 130_000}
    hogs = [Job(text(20), 300, fields=fields) for _ in range(3)]
    server = Server(tiny(), LOSSY).run(hogs + burst(30, 4000, 100, gap=5), watch)
    assert not server.evicted and not server.preemptions


def test_a_request_that_has_ended_leaves_the_forecast_as_it_was(tiny):
    horizons = []

    def watch(server, output):
        horizons.append(server.scheduler.pressure.forecast.horizon)

    wide = Job(text(20), 5, arrival=10, fields={"kv_window": 1024, "kv_min_capacity": 2048})
    Server(tiny(), LOSSY | {"max_window": 1024}).run([Job(text(2000), 50), wide], watch)
    assert horizons[5] == horizons[30] < 64 < 1024 < max(horizons)


def test_growing_to_the_ceiling_is_pressure_for_that_request_alone(tiny):
    def watch(server, output):
        tables = server.scheduler.managers[0].req_to_blocks.values()
        assert all(len(table) * BLOCK <= 4096 for table in tables)

    jobs = [Job(text(579), 300), Job(text(4000), 300)]
    assert Server(tiny(), LOSSY | {"max_capacity": 4096}).run(jobs, watch).evicted == jobs[1:]


def test_one_request_with_112_choices_of_h2o_does_not_hold_others_back(tiny):
    def steps_to_first_token(fields):
        prompt = text(20)
        choices = [Job(prompt, 600, fields=fields) for _ in range(112)]
        others = [Job(text(4000), 200, arrival=20 + 10 * i) for i in range(30)]
        Server(tiny(), {"capacity": 1024}).run(choices + others)
        return max(job.first_token_at - job.arrival for job in others)

    assert steps_to_first_token({"kv_policy": "h2o"}) <= 2 * steps_to_first_token(
        {"kv_policy": "none"}
    )


@pytest.mark.parametrize(("prompt", "output"), [(8000, 300), (300, 6000)], ids=["queue", "growth"])
def test_recall_shortens_a_run_that_blocks_limit_and_preempts_nobody(tiny, prompt, output):
    stock, auto = (
        Server(tiny(), each, pool=100_000).run(burst(40, prompt, output)) for each in (None, AUTO)
    )
    assert auto.evicted and auto.steps < 0.85 * stock.steps and not auto.preemptions


def test_with_a_full_host_tier_auto_is_no_worse_than_stock(tiny):
    stock = Server(tiny(), None, pool=100_000).run(burst(40, 8000, 300))
    auto = Server(tiny(), AUTO, pool=100_000, host=131_072).run(burst(40, 8000, 300))
    assert 0 < len(auto.evicted) < 40 and auto.steps <= stock.steps
    assert auto.preemptions <= stock.preemptions


def test_at_32k_recall_holds_under_21_percent_of_the_full_caches_blocks(tiny):
    held = []

    def watch(server, output):
        if server.scheduler.table.has_evicted("0"):
            held.append(server.scheduler.kv_cache_manager.usage * POOL)

    Server(tiny(), AUTO).run([Job(text(32768), 200, fields={"kv_when": "always"})], watch)
    print(f"{max(held) / 32768:.1%}")
    assert 0.1875 < max(held) / 32768 <= 0.21
