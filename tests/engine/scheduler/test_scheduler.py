"""vLLM's real scheduler and block pool, driven through arrivals, aborts, preemptions and hits.

No model runs. Instead each slot remembers what was written to it, and every step checks that each
request reads back exactly what it wrote or kept.
"""

import collections
import copy
import dataclasses
import itertools
import math
import random
import types
from unittest import mock

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from vllm import EngineArgs, SamplingParams
from vllm.config import SpeculativeConfig
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from tests.support.marks import slow
from tests.support.models import tokens
from vllm_kvevict.cache.host_tier import HOST_PAGE_SIZE
from vllm_kvevict.cache.kept import KeptEntries
from vllm_kvevict.engine.config import HOST_TOKENS, slot_sizes
from vllm_kvevict.engine.messages import attach_plan, metadata_of, take_report
from vllm_kvevict.engine.scheduler import host_pages
from vllm_kvevict.engine.scheduler.block_manager import EvictingManager
from vllm_kvevict.engine.scheduler.request_state import DeferredEviction
from vllm_kvevict.errors import SettingError
from vllm_kvevict.eviction.task import TaskKind
from vllm_kvevict.planning.inputs import Limits, Prompt
from vllm_kvevict.planning.planner import plan_request
from vllm_kvevict.planning.settings import ServerSettings, read_request

BLOCK = 16
BUFFER = 8
SLOT_BYTES = 64
HOST = 5 * HOST_PAGE_SIZE
ZERO = "zeroed"
SAMPLED = 7
SERVER = ServerSettings(min_interval=1, min_chunk=16)
ATTENTION = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32)
STATE = MambaSpec(block_size=BLOCK, shapes=((256,),), dtypes=(torch.float32,))
CHECKPOINTS = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": BLOCK}
"""As vLLM runs Qwen3.5 on a GPU."""
OTHER_GROUPS = {
    "plain": [],
    "sliding window": [SlidingWindowManager.layer_config(ATTENTION, sliding_window=24)],
    "qwen3.5": [MambaManager.layer_config(STATE, enable_prefix_caching=True, **CHECKPOINTS)] * 3,
}
fields = st.just({}) | st.fixed_dictionaries(
    {
        "kv_policy": st.sampled_from(
            ["snapkv", "streaming", "h2o", "lru", "readahead", "recall", "recall"]
        ),
        "kv_capacity": st.integers(30, 90),
        "kv_interval": st.integers(1, 24),
        "kv_protect_prefix": st.sampled_from([0, 4, 20]),
        "kv_window": st.integers(0, 8),
        "kv_prefill": st.sampled_from(["auto", "chunked"]),
        "kv_chunk": st.integers(16, 50),
        "kv_delay": st.just(0) | st.integers(1, 40),
        "kv_when": st.sampled_from(["always", "pressure"]),
    }
)


def build(config, layout, blocks=17):
    layers = [
        EvictingManager.layer_config(ATTENTION, slot_bytes=SLOT_BYTES, head_size=16),
        *OTHER_GROUPS[layout],
    ]
    groups = [KVCacheGroup.from_layers({f"layer{i}": layer}) for i, layer in enumerate(layers)]
    blocks = blocks + sum(
        group.max_allocated_blocks_per_request(config) + 2 for group in groups[1:]
    )
    config.cache_config.num_gpu_blocks = blocks
    config.cache_config.effective_attention_block_size = BLOCK
    setattr(config.cache_config, HOST_TOKENS, HOST)
    cache = KVCacheConfig(blocks, [], groups, prefix_cache_retention_interval=0)
    return config.scheduler_config.get_scheduler_cls()(
        config, cache, StructuredOutputManager(config), BLOCK
    )


class Machine(RuleBasedStateMachine):
    def __init__(self, config, layout, seen, blocks=17):
        super().__init__()
        self.scheduler = build(config, layout, blocks)
        self.seen = seen
        self.can_probe = layout != "qwen3.5"
        self.depth = config.max_concurrent_batches
        self.drafts = config.num_speculative_tokens
        self.sizes = slot_sizes(config)
        self.choose = random.Random(0)
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.requests = []
        self.in_flight = collections.deque()
        self.slots = {}
        self.running = {}
        self.host = {}
        self.unclean = set()
        """The blocks that hold a query or metadata."""

    @rule(
        fields=fields,
        document=st.integers(0, 1),
        length=st.integers(1, 300),
        output=st.integers(1, 70),
        copies=st.integers(1, 3),
        priority=st.integers(0, 2),
    )
    def arrive(self, fields, document, length, output, copies, priority):
        limits = Limits(self.scheduler.pool_tokens, self.sizes, 8, uneven=True, host_tokens=HOST)
        prompt = Prompt(length, output, can_probe=self.can_probe)
        try:
            plan = plan_request(read_request(fields), SERVER, limits, prompt)
        except SettingError:
            return
        for _ in range(copies):
            params = SamplingParams(max_tokens=output)
            attach_plan(params, plan)
            hasher = get_request_block_hasher(BLOCK, sha256)
            text = tokens(300, document)[:length]
            number = len(self.requests)
            request = Request(
                str(number),
                text,
                params,
                None,
                arrival_time=number,
                priority=priority,
                block_hasher=hasher,
            )
            request.plan = plan
            request.report = None
            request.deferred = plan and plan.pressure
            request.replan = lambda more: plan_request(
                read_request(fields | more), SERVER, limits, prompt
            )
            self.requests.append(request)
            self.scheduler.add_request(request)

    @rule(policy=st.sampled_from(["snapkv", "readahead", "recall"]), length=st.integers(40, 60))
    def crowd(self, policy, length):
        """They fit when they arrive, and pressure comes while they answer."""
        fields = {"kv_policy": policy, "kv_capacity": 32, "kv_when": "pressure", "kv_window": 4}
        self.arrive(fields, 1, length, output=90, copies=3, priority=1)

    @rule(index=st.integers(0, 50))
    def abort(self, index):
        if self.requests:
            self.scheduler.finish_requests(
                str(index % len(self.requests)), RequestStatus.FINISHED_ABORTED
            )

    @rule(count=st.integers(1, 25))
    def step(self, count):
        for _ in range(count):
            output = self.scheduler.schedule()
            self.in_flight.append((output, self.execute(output)))
            if len(self.in_flight) == self.depth:
                self.read_reports(self.scheduler.update_from_output(*self.in_flight.popleft()))
            if self.drafts and self.depth == 1:
                names = [request.request_id for request in self.scheduler.running]
                drafts = [[SAMPLED] * self.drafts for _ in names]
                self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))
            self.blocks_are_accounted_for()

    def read_reports(self, by_client):
        """A token that follows an eviction never reaches the front end before its report."""
        for output in (each for client in by_client.values() for each in client.outputs):
            request = self.requests[int(output.request_id)]
            if report := take_report(output.kv_transfer_params or {}):
                assert report.plan == request.plan and report.has_evicted
                request.report = report
            if (
                request.plan
                and request.plan.first_eviction < request.num_tokens
                and not request.deferred
            ):
                assert request.report

    def execute(self, output):
        """What a worker does, with a label in place of each key and value."""
        step = metadata_of(output)
        cached = output.scheduled_cached_reqs
        for block in step.stale_blocks:
            self.unclean.discard(block)
            self.slots |= {(block, offset): ZERO for offset in range(BLOCK)}
        self.seen["preempted"] += len(output.preempted_req_ids)
        for name, request_state in self.scheduler.table.states.items():
            request = self.requests[int(name)]
            if request.deferred and not isinstance(request_state, DeferredEviction):
                self.activate(request, request_state.plan)
            assert request.deferred or request_state.plan == request.plan
        for new in output.scheduled_new_reqs:
            request = self.requests[int(new.req_id)]
            if new.req_id in step.started or new.req_id not in self.scheduler.table.states:
                held = [self.label(request, p) for p in range(new.num_computed_tokens)]
                self.running[new.req_id] = types.SimpleNamespace(
                    held=held, num_evictions=0, scored_at=0, metadata_slots=0
                )
                self.seen["hit"] += bool(held and request.plan)
            state = self.running[new.req_id]
            state.table = list(new.block_ids[0])
            state.start = new.num_computed_tokens
            state.text = list(new.prefill_token_ids)
            state.boundary = math.inf
            state.buffer = None
        for name, blocks, start in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            state = self.running[name]
            state.table = ([] if name in step.replaced_tables else state.table) + list(
                blocks[0] if blocks else []
            )
            assert state.start == start or (self.drafts and state.start < start)
        for name, boundary in step.step_boundaries.items():
            self.running[name].boundary = boundary
        for name, buffer in step.buffers.items():
            self.running[name].buffer = buffer
        host = self.scheduler.table.host
        self.seen["waited for the host"] += bool(host.stalled or host.refused)
        sampled = []
        for name, count in output.num_scheduled_tokens.items():
            request = self.requests[int(name)]
            state = self.running[name]
            drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
            end = state.start + count - drafts
            first_draft = end
            while (
                len(state.text)
                < first_draft
                <= end
                < min(first_draft + drafts, state.boundary - self.depth)
                and self.choose.random() < 0.75
            ):
                end += 1
            self.seen["accepted"] += end - first_draft
            self.seen["limited"] += end == state.boundary - self.depth < first_draft + drafts
            for position in range(state.start, end):
                true = (
                    position >= len(state.text)
                    or state.text[position] == request.all_token_ids[position]
                )
                exact = true and not state.num_evictions
                state.held.append(self.label(request, position) if exact else (name, position))
                self.slots[self.slot(state.table, len(state.held) - 1)] = state.held[-1]
                self.record(state.buffer, position, ("query", name, position))
            for i in range(first_draft + drafts - end + self.scheduler.num_lookahead_tokens):
                block, _ = slot = self.slot(state.table, len(state.held) + i)
                assert self.pool.blocks[block].block_hash is None, "a draft is published"
                self.slots[slot] = "rejected"
                if end + i < min(first_draft + drafts, state.boundary):
                    self.record(state.buffer, end + i, "rejected")
            sampled.append([SAMPLED] * (1 + end - first_draft) * (end >= len(state.text)))
            state.start = end
        for name in output.num_scheduled_tokens:
            state = self.running[name]
            assert [
                self.slots[self.slot(state.table, i)] for i in range(len(state.held))
            ] == state.held
            assert self.unclean.isdisjoint(state.table), "a side block is read as entries"
        for task in step.tasks:
            self.read_queries(task)
            if task.kind is TaskKind.EVICT:
                self.evict(task)
            elif task.kind is TaskKind.SCORE:
                self.running[task.request_id].scored_at = task.end
            self.rewrite_metadata(task)
        for name in step.stop_recording:
            self.running[name].buffer = None
        return ModelRunnerOutput(
            req_ids=list(output.num_scheduled_tokens), sampled_token_ids=sampled
        )

    def activate(self, request, plan):
        """Pressure decides once, changes no token that is out, and can be replayed."""
        assert plan.first_eviction >= request.num_tokens or not request.num_output_tokens
        again = request.replan(plan.replay)
        assert (again.next_eviction(), again.peak(512), again.num_recent) == (
            plan.next_eviction(),
            plan.peak(512),
            plan.num_recent,
        )
        self.seen["activated late"] += plan.delay > request.plan.delay
        request.plan = plan
        request.deferred = False

    def write_side_slot(self, blocks, index, label):
        block, _ = slot = self.slot(blocks, index)
        assert self.pool.blocks[block].block_hash is None, "a side block is published"
        self.unclean.add(block)
        self.slots[slot] = label

    def record(self, buffer, position, label):
        if buffer:
            self.write_side_slot(buffer.blocks[0], position % buffer.size, label)

    def read_queries(self, task):
        plan = self.requests[int(task.request_id)].plan
        num_scoring = 0 if task.kind is TaskKind.ACCUMULATE else plan.num_queries
        for position in range(task.end - max(num_scoring, task.num_new_queries), task.end):
            found = self.slots[self.slot(task.buffer.blocks[0], position % task.buffer.size)]
            assert found == ("query", task.request_id, position)

    def rewrite_metadata(self, task):
        """It must be as the last task left it, and its blocks must hold what this one leaves."""
        plan = self.requests[int(task.request_id)].plan
        state = self.running[task.request_id]
        blocks = task.metadata_blocks[0]
        for index in range(state.metadata_slots):
            assert self.slots[self.slot(blocks, index)] == ("metadata", task.request_id, index)
        if task.kind is TaskKind.EVICT:
            state.num_kept = len(state.held)
        num_kept = state.num_kept if state.num_evictions else 0
        position = task.end - task.num_probe_tokens
        num_with_memory = plan.num_kept(position) * plan.has_memory
        if task.kind is TaskKind.SCORE:
            num_with_memory = position - plan.num_evicted(position - 1)
        kept = KeptEntries(plan.num_implicit, num_kept, num_with_memory, False, plan.memory_bytes)
        state.metadata_slots = -(-kept.num_bytes // SLOT_BYTES)
        if plan.recalls:
            count = plan.num_evicted(position)
            state.metadata_slots = self.sizes.sketch_layout.num_slots(kept.num_bytes, count)
            self.rewrite_host(task, plan.num_evicted(position - 1), count)
        for index in range(state.metadata_slots):
            self.write_side_slot(blocks, index, ("metadata", task.request_id, index))

    def rewrite_host(self, task, num_before, count):
        """Each evicted entry has a place on the host, and nobody else has written there."""
        for index in range(count):
            place = (task.host_pages[index // HOST_PAGE_SIZE], index % HOST_PAGE_SIZE)
            assert index >= num_before or self.host[place] == (task.request_id, index)
            self.host[place] = (task.request_id, index)
        self.seen["recalled"] += 1

    def evict(self, task):
        plan = self.requests[int(task.request_id)].plan
        state = self.running[task.request_id]
        assert task.blocks[0] == state.table and task.end == state.start
        position = task.end - task.num_probe_tokens
        scored = plan.has_scoring_pass and position >= plan.prompt_tokens
        assert state.scored_at == (plan.question_window_end if scored else 0)
        prefix = plan.protection.prefix
        state.held = state.held[:prefix] + state.held[prefix - plan.num_kept(position) :]
        state.num_evictions += 1
        self.seen["evicted"] += 1
        table = task.target_blocks[0]
        for i, entry in enumerate(state.held):
            block, _ = slot = self.slot(table, i)
            if i >= prefix or block != task.blocks[0][i // BLOCK]:
                assert self.pool.blocks[block].ref_cnt == 1, "written while shared"
                assert self.pool.blocks[block].block_hash is None, "written while published"
                self.slots[slot] = entry

    @staticmethod
    def slot(table, index):
        return table[index // BLOCK], index % BLOCK

    @staticmethod
    def label(request, position):
        """With the full cache, an entry depends on the tokens up to it and nothing else."""
        return hash((*request.all_token_ids[: position + 1], *[SAMPLED] * 16)[: position + 1])

    @invariant()
    def blocks_are_accounted_for(self):
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        tables = [table for manager in managers for table in manager.req_to_blocks.values()]
        tables += [[*side.buffer, *side.metadata] for side in managers[0].side_blocks.values()]
        owners = collections.Counter(b.block_id for table in tables for b in table if not b.is_null)
        assert {b.block_id: b.ref_cnt for b in self.pool.blocks[1:] if b.ref_cnt} == owners
        assert self.pool.get_num_free_blocks() == len(self.pool.blocks) - 1 - len(owners)
        for name, request_state in self.scheduler.table.states.items():
            plan = request_state.plan
            if request_state.next_eviction.previous >= plan.prompt_tokens:
                most = plan.capacity + plan.interval + (self.depth + 1) * self.drafts
                assert len(managers[0].req_to_blocks[name]) <= -(-most // BLOCK)
            assert len(self.scheduler.requests[name].block_hashes) * BLOCK <= plan.first_eviction

    @invariant()
    def host_pages_are_accounted_for(self):
        host = self.scheduler.table.host
        assert host.held.keys() <= {request.request_id for request in self.scheduler.running}
        assert sorted(itertools.chain(host.free, *host.held.values())) == list(range(5))

    def teardown(self):
        for _ in range(1000):
            if self.scheduler.has_unfinished_requests():
                self.step(20)
        for request in self.requests:
            aborted = request.status == RequestStatus.FINISHED_ABORTED
            assert aborted or request.num_output_tokens == request.max_tokens
        assert not self.scheduler.table.host.held
        assert self.pool.get_usage() == 0 and not self.scheduler.table.states
        assert not self.scheduler.managers[0].side_blocks and not self.scheduler.pressure.requests


def configure(model, **options):
    init_none_hash(sha256)
    return EngineArgs(
        model,
        max_model_len=512,
        max_num_seqs=6,
        max_num_batched_tokens=64,
        additional_config={"kvevict": {"max_window": BUFFER, "window": BUFFER}},
        **options,
    ).create_engine_config()


either_scheduler = pytest.mark.parametrize(
    "asynchronous", [slow(False), True], ids=["sync", "async"]
)


@either_scheduler
@pytest.mark.parametrize(
    ("layout", "order"),
    [("plain", "fcfs"), ("plain", "priority"), ("sliding window", "fcfs"), ("qwen3.5", "fcfs")],
)
def test_no_block_is_leaked_or_written_while_shared_and_every_request_ends(
    tiny, asynchronous, layout, order
):
    config = configure(tiny(), async_scheduling=asynchronous, scheduling_policy=order)
    seen = collections.Counter()
    run_state_machine_as_test(
        lambda: Machine(copy.copy(config), layout, seen),
        settings=settings(max_examples=30, stateful_step_count=25, phases=[Phase.generate]),
    )
    events = ("preempted", "hit", "evicted", "recalled", "activated late")
    assert min(seen[each] for each in events) > 5, seen


@either_scheduler
@pytest.mark.parametrize("when", ["always", "pressure"])
def test_requests_that_outgrow_the_host_together_wait_and_all_end(
    tiny, monkeypatch, asynchronous, when
):
    """Each needs four of its five pages in the end, and begins with one."""
    monkeypatch.setattr(host_pages, "TOKENS_AHEAD", 0)
    seen = collections.Counter()
    machine = Machine(configure(tiny(), async_scheduling=asynchronous), "plain", seen, blocks=25)
    fields = {"kv_policy": "recall", "kv_capacity": 32, "kv_when": when}
    machine.arrive(fields, 0, 20, output=260, copies=5, priority=0)
    machine.teardown()
    assert len(machine.requests) == 5 and seen["waited for the host"] and seen["preempted"]


def speculating(model, depth, drafts, lookahead):
    """Set afterwards, as the CPU platform refuses it. Only a drafter that attends looks ahead."""
    config = configure(model, async_scheduling=depth > 1)
    config.scheduler_config.async_scheduling_depth = max(depth, 2)
    config.speculative_config = SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=drafts,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    assert config.max_concurrent_batches == depth
    ahead = property(lambda self: drafts * lookahead)
    return config, mock.patch.object(type(config), "num_lookahead_tokens", ahead)


@pytest.mark.parametrize(
    ("layout", "depth", "drafts", "lookahead"),
    [("plain", 1, 2, True), ("plain", 2, 3, True), ("sliding window", 3, 4, False)],
)
def test_with_drafts_in_flight_each_eviction_falls_exactly_and_finds_its_queries(
    tiny, layout, depth, drafts, lookahead
):
    (config, looking_ahead) = speculating(tiny(), depth, drafts, lookahead)
    seen = collections.Counter()
    with looking_ahead:
        run_state_machine_as_test(
            lambda: Machine(copy.copy(config), layout, seen, blocks=21),
            settings=settings(max_examples=40, stateful_step_count=25, phases=[Phase.generate]),
        )
        machine = Machine(copy.copy(config), layout, seen, blocks=21)
        for policy in ("snapkv", "recall"):  # as few random runs reach pressure
            fields = {"kv_policy": policy, "kv_capacity": 32, "kv_window": 4, "kv_when": "pressure"}
            machine.arrive(fields, 0, 40, output=150, copies=2, priority=0)
        machine.teardown()
    assert (
        min(seen[event] for event in ("preempted", "hit", "evicted", "accepted", "limited")) > 5
    ), seen
    assert seen["activated late"], seen


@pytest.mark.parametrize("length", range(150, 228, 7))
def test_no_recurrent_state_is_checkpointed_after_an_eviction_within_the_prompt(tiny, length):
    seen = collections.Counter()
    machine = Machine(configure(tiny()), "qwen3.5", seen)
    fields = {"kv_policy": "snapkv", "kv_capacity": 48, "kv_window": 4}
    fields |= {"kv_prefill": "chunked", "kv_chunk": 48}
    machine.arrive(fields, 0, length, output=4, copies=1, priority=0)
    machine.teardown()
    assert seen["evicted"] > 1


def test_prefill_chunks_that_must_be_aligned_are_refused(tiny, monkeypatch):
    """No step could end at an eviction between two boundaries, so the request would stall."""
    options = CHECKPOINTS | {"enable_prefix_caching": True, "prefill_chunk_alignment": BLOCK}
    aligned = MambaManager.layer_config(STATE, **options)
    monkeypatch.setitem(OTHER_GROUPS, "aligned", [aligned])
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT"):
        build(configure(tiny()), "aligned")


def test_a_request_that_cannot_fit_and_slips_past_the_front_end_fails_alone(tiny):
    scheduler = build(configure(tiny(), async_scheduling=False), "plain")
    for name, length in (("long", 400), ("short", 20)):
        scheduler.add_request(Request(name, tokens(length), SamplingParams(max_tokens=1), None))
    nothing = ModelRunnerOutput(req_ids=[], sampled_token_ids=[])
    (failed,) = scheduler.update_from_output(scheduler.schedule(), nothing)[0].outputs
    assert "KV pool holds 256" in failed.error.message
    assert scheduler.schedule().num_scheduled_tokens == {"short": 20}


@pytest.mark.parametrize(("delay", "at_once"), [(1, 2), (40, 1)])
def test_admission_counts_a_delay_so_that_nobody_is_preempted(tiny, delay, at_once):
    """Two prompts and their side blocks fill the pool, which leaves no room for copies."""
    seen = collections.Counter()
    machine = Machine(configure(tiny(), async_scheduling=False), "plain", seen, blocks=19)
    for document in (0, 1):
        fields = {"kv_policy": "snapkv", "kv_capacity": 64, "kv_window": 4, "kv_delay": delay}
        machine.arrive(fields, document, 110, output=60, copies=1, priority=0)
    machine.step(4)
    assert len(machine.scheduler.running) == at_once
    machine.teardown()
    assert seen["evicted"] and not seen["preempted"]


def test_a_replay_that_fills_the_pool_goes_without_a_copy_of_its_survivors(tiny):
    """Its prompt alone leaves room for one, but its first eviction was put off."""
    seen = collections.Counter()
    machine = Machine(configure(tiny(), async_scheduling=False), "plain", seen)
    fields = {"kv_policy": "recall", "kv_capacity": 38, "kv_protect_prefix": 20, "kv_delay": 50}
    machine.arrive(fields, 0, 147, output=64, copies=1, priority=0)
    (request,) = machine.requests
    state = machine.scheduler.table.states["0"]
    request.plan = state.plan = dataclasses.replace(state.plan, keep_cached=True)
    machine.step(52)
    assert not seen["evicted"]
    machine.scheduler.reset_prefix_cache(reset_running_requests=True)
    machine.teardown()
    assert seen["evicted"] and request.num_preemptions
