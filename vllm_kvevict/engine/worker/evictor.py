"""A worker's side of eviction: connects addressing, query recording and cuts to vLLM's runner."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_kvevict import _compat
from vllm_kvevict.cache.queries import QueryStore
from vllm_kvevict.cache.uneven import CpuUnevenAttention, UnevenAttention
from vllm_kvevict.cut.compaction import Accumulator, Compactor
from vllm_kvevict.cut.selfcheck import fuse
from vllm_kvevict.cut.state import Held
from vllm_kvevict.engine.config import evicting_groups, on_cpu, refuse, server_settings, tokens_in
from vllm_kvevict.engine.messages import Step, step_of
from vllm_kvevict.engine.patches import wrap_one
from vllm_kvevict.engine.worker import layers as inspect_layers
from vllm_kvevict.engine.worker.addressing import Addressing
from vllm_kvevict.engine.worker.batch import Batch
from vllm_kvevict.engine.worker.cutter import Cutter
from vllm_kvevict.engine.worker.memory import footprint_of
from vllm_kvevict.engine.worker.proof import prove_lengths
from vllm_kvevict.engine.worker.recorder import Recorder

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.utils import AttentionGroup

Prepared = tuple[tuple[Tensor, ...], Tensor]
"""Each cache group's block table, and its slot mapping."""
AttentionObserver = Callable[[int, Tensor, Tensor, Tensor, Tensor], None]
"""Sees a layer's index, queries, keys, values and output, unless a graph is replayed."""


class Evictor:
    """A step is `begin`, the runner's forward pass and sampling, then `finish`."""

    def __init__(
        self, config: VllmConfig, runner: "GPUModelRunner", layers: dict[str, Attention]
    ) -> None:
        self.config, self.runner, self.layers = config, runner, layers
        device, self._seats = runner.device, config.scheduler_config.max_num_seqs
        self._max_tokens = config.scheduler_config.max_num_batched_tokens
        self.shape = inspect_layers.shape_of(next(iter(layers.values())))
        self.rules = [inspect_layers.rule_of(layer) for layer in layers.values()]
        self.scales = torch.tensor([rule.scale for rule in self.rules], device=device)
        self.output_metric = inspect_layers.output_metric(runner.get_model(), layers, device)
        self.footprint = footprint_of(config, layers)
        self.uneven = None
        if server_settings(config).uneven:
            if not inspect_layers.format_of(next(iter(layers.values()))).compiled:
                raise refuse("uneven counts in this KV cache's format", "Add --no-kv-uneven")
            kind = CpuUnevenAttention if on_cpu() else UnevenAttention
            heads = (self._seats, len(layers), self.shape.kv_heads)
            self.uneven = kind(heads, self._max_tokens, device)
        self.addressing = Addressing(self._seats, self._max_tokens, self.uneven, device)
        self.observers: list[AttentionObserver] = []
        self.live: list[tuple[slice, Accumulator]] = []
        """The step's tokens whose queries are accumulated at once, layer by layer."""
        self._forwards: list[tuple[object, object, object]] = []
        """Each layer's attention, with its own forward and ours."""
        self._hooked = True
        self.step, self.added = Step(), list[str]()
        self.num_tokens, self.prepared = 0, False

    def scratch_bytes(self) -> int:
        """An upper estimate of what a cut needs while it runs, for the longest request."""
        return self.footprint.scratch_bytes(self.config.model_config.max_model_len)

    def attach(self) -> None:
        """Hook the runner. The pool must exist, and graphs must not have been captured yet."""
        pool, compilation = self.runner.kv_cache_config, self.config.compilation_config
        self.group_ids = evicting_groups(pool)
        groups = [g for i in self.group_ids for g in self.runner.attn_groups[i] if g.layer_names]
        by_layer = [next(g for g in groups if name in g.layer_names) for name in self.layers]
        # Python does not run when a graph replays, so a captured pass cannot skip anything.
        uncompiled = compilation.mode == CompilationMode.NONE
        self.captured = not uncompiled or compilation.cudagraph_mode != CUDAGraphMode.NONE
        self.cache = inspect_layers.cache_of(self.layers)
        self.recorder = Recorder(self._query_store(tokens_in(pool)), self._seats)
        compactor = Compactor(
            self.cache,
            [self.group_ids.index(group.kv_cache_group_id) for group in by_layer],
            self._read_queries,
            self.output_metric,
            tensor_model_parallel_all_reduce,
        )
        compactor.fused = fuse(compactor, self.recorder.queries, self.scales)
        self.cutter = Cutter(compactor, pool.kv_cache_groups[self.group_ids[0]].block_size)
        for group in groups:
            self._hook_builder(group)
        self.addressing.join_tables(by_layer)
        for index, (layer, group) in enumerate(zip(self.layers.values(), by_layer, strict=True)):
            plain = layer.impl.forward
            wrap_one(layer.impl, "AttentionImpl.forward", self._forward_for(index, group))
            self._forwards.append((layer.impl, plain, layer.impl.forward))
            if hasattr(layer.impl, "query_sink") and layer.dtype == torch.float32:
                store = self.recorder.queries
                layer.impl.query_sink = store.data[index].numpy(), store.destinations.numpy()
        wrap_one(self.runner, "GPUModelRunner.prepare_attn", self._prepare)
        if not on_cpu():  # where weights are repacked
            wrap_one(self.runner, "GPUModelRunner.on_target_weights_replaced", self._follow_weights)
        self.addressing.attending = True  # in warm-up, so that the uneven kernel is compiled

    def _query_store(self, pool_tokens: int) -> QueryStore:
        demand = self.footprint.demand
        return QueryStore(
            (len(self.layers), self.shape.heads, self.shape.head_size),
            demand.num_rings(pool_tokens),
            demand.window,
            demand.spill_rows(pool_tokens),
            self._max_tokens,
            next(iter(self.layers.values())).dtype,
            self.runner.device,
        )

    def _read_queries(self, layers: slice, rows: Tensor) -> Tensor:
        return self.recorder.queries.scaled(layers, rows, self.scales, self.shape.kv_heads)

    def _hook_builder(self, group: "AttentionGroup") -> None:
        builder, lengths = group.get_metadata_builder(), self.addressing.lengths

        def build(
            original: Callable[..., object],
            common_prefix_len: int,
            common_attn_metadata: CommonAttentionMetadata,
            *args: object,
            **kwargs: object,
        ) -> object:
            return original(common_prefix_len, physical(common_attn_metadata), *args, **kwargs)

        def capture(
            original: Callable[..., object], common_attn_metadata: CommonAttentionMetadata
        ) -> object:
            """A composite backend captures without its `build`."""
            return original(physical(common_attn_metadata))

        def physical(common: CommonAttentionMetadata) -> CommonAttentionMetadata:
            self.addressing.note_table(group, common.block_table_tensor)
            return lengths.physical(group, common)

        lengths.add_builder(group)
        wrap_one(builder, "AttentionMetadataBuilder.build", build)
        wrap_one(builder, "AttentionMetadataBuilder.build_for_cudagraph_capture", capture)
        prove_lengths(
            group,
            self.runner.block_tables.get_dummy_block_tables(1)[group.kv_cache_group_id],
            lengths.shortened,
            graphs=self.config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
            composite=len(self.layers[group.layer_names[0]].impl.get_impl_variants()) > 1,
        )

    def _forward_for(self, index: int, group: "AttentionGroup") -> Callable[..., Tensor]:
        recorder, addressing, scale = self.recorder, self.addressing, self.rules[index].scale
        impl = list(self.layers.values())[index].impl

        def forward(
            attend: Callable[..., Tensor],
            layer: Attention,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            kv_cache: Tensor,
            attn_metadata: object,
            output: Tensor,
            **kwargs: object,
        ) -> Tensor:
            if self.captured or (recorder.recording and not getattr(impl, "stores_queries", False)):
                recorder.queries.record(index, query)
            result = output
            if self.captured or not addressing.all_uneven:
                result = attend(layer, query, key, value, kv_cache, attn_metadata, output, **kwargs)
            if attn_metadata is None:  # a dummy run
                return result
            if self.uneven and (addressing.attending or self.captured):
                table = addressing.uneven_table(group)
                self.uneven.attend(self.cache, index, table, query, scale, output)
            for tokens, accumulate in self.live:
                accumulate(index, query[tokens], scale)
            for observe in self.observers:
                observe(index, query, key, value, output)
            return result

        return forward

    @torch.inference_mode()
    def _follow_weights(self, notify: Callable[[], None]) -> None:
        notify()
        model, device = self.runner.get_model(), self.runner.device
        self.output_metric.copy_(inspect_layers.output_metric(model, self.layers, device))
        if fused := self.cutter.compactor.fused:
            fused.follow(self.output_metric)

    def begin(self, output: "SchedulerOutput") -> None:
        """Before the runner sees the step."""
        self.step, self.num_tokens = step_of(output), output.total_num_scheduled_tokens
        for request_id in (*output.finished_req_ids, *(output.preempted_req_ids or ())):
            self.cutter.held.pop(request_id, None)
            self.recorder.loans.pop(request_id, None)
        self.recorder.loans |= self.step.rings
        self.added = [new.req_id for new in output.scheduled_new_reqs]
        for new in output.scheduled_new_reqs:
            if (plan := self.step.started.get(new.req_id)) and new.sampling_params:
                self.cutter.held[new.req_id] = Held(plan, (new.sampling_params.seed or 0) % 2**63)

    def _prepare(self, prepare: Callable[..., Prepared], input_batch: "InputBatch") -> Prepared:
        """Redirect the step's cache writes, in place: the forward context aliases them."""
        tables, slot_mappings = prepare(input_batch)
        seats, held = self.runner.req_states.req_id_to_index, self.cutter.held
        for request_id in self.added:
            self.addressing.seat(seats[request_id], held.get(request_id))
        for request_id in (*self.added, *self.step.rings):
            self.recorder.seat(seats[request_id], request_id)
        self.prepared, self.addressing.attending = True, False
        if held:
            batch = Batch(
                input_batch.req_ids,
                input_batch.idx_mapping_np,
                input_batch.num_computed_tokens_np,
                input_batch.num_scheduled_tokens,
            )
            self.recorder.expect(batch, self.step.tasks)
            self.live = [
                (
                    batch.tokens_of(task.request_id),
                    self.cutter.accumulator(task, self.recorder.rows),
                )
                for task in self.step.tasks
                if task.live
            ]
            groups = [(tables[i], slot_mappings[i]) for i in self.group_ids]
            self.addressing.redirect(batch, groups, self.cutter.block_size)
        self._hook_if_needed()
        return tables, slot_mappings

    def _hook_if_needed(self) -> None:
        """Most steps need nothing of us around attention. They are spared two calls a layer."""
        copying = self.recorder.recording and not self._stores_queries()
        others = self.captured or self.addressing.attending or self.live or self.observers
        if (needed := bool(copying or others)) != self._hooked:
            self._hooked = needed
            for impl, plain, ours in self._forwards:
                vars(impl)["forward"] = ours if needed else plain

    def _stores_queries(self) -> bool:
        """Whether each layer's cache write records them."""
        return all(getattr(impl, "stores_queries", False) for impl, *_ in self._forwards)

    def finish(self) -> None:
        """Outside any graph, and after sampling: the tokens leave the device ahead of the cut."""
        if self.addressing.lengths.bypassed or (self.step.tasks and not self.prepared):
            raise RuntimeError("KV eviction: the runner bypassed prepare_attn or a builder")
        for _, accumulator in self.live:
            accumulator.finish()
        if tasks := self.step.tasks:
            for task, done in zip(tasks, self.cutter.run(tasks, self.recorder.rows), strict=True):
                seat = self.runner.req_states.req_id_to_index[task.request_id]
                if task.cut:
                    self.addressing.seat(seat, done.held, done.uneven)
                if task.returns_ring:
                    self.recorder.loans.pop(task.request_id, None)
                    self.recorder.seat(seat, task.request_id)
        for request_id in self.step.paused:
            self.recorder.pause(self.runner.req_states.req_id_to_index[request_id])
        self.recorder.reset()
        self.addressing.reset()
        self.step, self.prepared, self.live = Step(), False, []

    if not TYPE_CHECKING:
        __getattr__ = _compat.evictor_attribute
