"""A worker's side of eviction: steers attention to the kept entries, then runs the step's tasks."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.platforms import current_platform
from vllm.utils import torch_utils

from vllm_kvevict.cache.paged import PagedCache, open_cache
from vllm_kvevict.cache.queries import QueryStore
from vllm_kvevict.cache.selfcheck import accelerated
from vllm_kvevict.cache.uneven import CpuUnevenAttention, UnevenAttention
from vllm_kvevict.cut.compaction import Compactor, Held, Job
from vllm_kvevict.cut.footprint import Footprint
from vllm_kvevict.engine.config import demand, on_cpu, server_settings
from vllm_kvevict.engine.hooks import around
from vllm_kvevict.engine.messages import Step, Task
from vllm_kvevict.engine.scheduling.manager import tokens_in
from vllm_kvevict.engine.worker.layers import output_metric, shape_of
from vllm_kvevict.engine.worker.proof import prove_lengths
from vllm_kvevict.engine.worker.stopwatch import Stopwatch

NEVER = 2**62
NO_RING = -1


class Evictor:
    """Everything that the forward pass reads is allocated by `attach` at the latest."""

    def __init__(self, config: VllmConfig, runner: Any, layers: dict[str, Any]) -> None:
        self.config, self.runner, self.layers = config, runner, layers
        server, device = server_settings(config), runner.device
        max_requests = config.scheduler_config.max_num_seqs
        max_tokens = config.scheduler_config.max_num_batched_tokens
        self.shape = shape = shape_of(next(iter(layers.values())))
        self.footprint = Footprint(
            len(layers),
            shape.heads,
            shape.kv_heads,
            shape.head_size,
            config.model_config.dtype.itemsize,
            config.model_config.max_model_len,
            bool(server.uneven),
            demand(config),
        )
        self.uneven = None
        if server.uneven:
            kind = CpuUnevenAttention if on_cpu() else UnevenAttention
            self.uneven = kind((max_requests, len(layers), shape.kv_heads), max_tokens, device)
        self.output_metric = output_metric(runner.get_model(), layers, device)
        self.scales = torch.tensor([layer.impl.scale for layer in layers.values()], device=device)
        self.hidden = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        """For each row of the batch, how much shorter stock attention sees its sequence."""

        self.stopwatch = Stopwatch(device)
        self.held: dict[str, Held] = {}
        self._loans: dict[str, int] = {}
        # By the runner's index for a request, so that a step needs no loop over requests:
        self.evicted = np.zeros(max_requests, np.int64)
        self.rings = np.full(max_requests, NO_RING)
        self.uneven_capacity = np.zeros(max_requests, np.int64)

        self.step, self.added = Step(), list[str]()
        self.hidden_on_host: Tensor | None = None
        self._shortened: set[object] = set()
        self.recording = self.attending = self.prepared = False

    def scratch_bytes(self) -> int:
        """An upper estimate of what a cut needs while it runs, for the longest request."""
        return self.footprint.scratch_bytes(self.config.model_config.max_model_len)

    def attach(self) -> None:
        """Hook the runner. The pool must exist, and graphs must not have been captured yet."""
        pool_tokens, queries = tokens_in(self.runner.kv_cache_config), self.footprint.demand
        self.queries = QueryStore(
            (len(self.layers), self.shape.heads, self.shape.head_size),
            queries.num_rings(pool_tokens),
            queries.window,
            queries.spill_rows(pool_tokens),
            len(self.hidden),
            self.config.model_config.dtype,
            self.runner.device,
        )
        groups = [
            group
            for groups in self.runner.attn_groups
            for group in groups
            if group.layer_names and group.layer_names[0] in self.layers
        ]
        by_layer = {name: group for group in groups for name in group.layer_names}
        first = next(iter(self.layers.values()))
        views = [layer.kv_cache for layer in self.layers.values()]
        self.cache = open_cache(
            views, lambda k, v, slots: first.impl.do_kv_cache_update(first, k, v, views[0], slots)
        )
        # vLLM's own CPU build keeps to torch: its thread pool is not numba's.
        if type(self.cache) is PagedCache and not current_platform.is_cpu():
            triton = not current_platform.uses_standalone_cpu_model_runner()
            group_size = self.shape.heads // self.shape.kv_heads
            self.cache = accelerated(self.cache, views, group_size, triton)
        kv_groups = self.runner.kv_cache_config.kv_cache_groups
        self.group_ids = [i for i, g in enumerate(kv_groups) if hasattr(g.manager_cls, "cut")]
        self.block_size = kv_groups[self.group_ids[0]].block_size
        self.compactor = Compactor(
            self.cache,
            [self.group_ids.index(by_layer[name].kv_cache_group_id) for name in self.layers],
            self._read_queries,
            self.output_metric,
            tensor_model_parallel_all_reduce,
        )
        compilation = self.config.compilation_config
        # Python does not run when a graph replays, so a captured pass cannot skip anything.
        self.captured = (compilation.mode, compilation.cudagraph_mode) != (
            CompilationMode.NONE,
            CUDAGraphMode.NONE,
        )
        self.tables: dict[Any, Tensor] = {}
        self._joined: Tensor | None = None
        for group in groups:
            self._shorten(group)
            prove_lengths(
                group,
                self.runner.block_tables.get_dummy_block_tables(1)[group.kv_cache_group_id],
                self._hiding,
                graphs=compilation.cudagraph_mode.has_full_cudagraphs(),
                composite=len(self.layers[group.layer_names[0]].impl.get_impl_variants()) > 1,
            )
        if self.uneven and len(groups) > 1:
            widths = [self.tables[group].shape[1] for group in groups]
            self._columns = dict(zip(groups, itertools.accumulate([0, *widths]), strict=False))
            self.uneven.columns = self._upload(
                np.array([self._columns[by_layer[name]] for name in self.layers])
            )
            self._joined = self.tables[groups[0]].new_zeros(len(self.evicted), sum(widths))
        for index, (name, layer) in enumerate(self.layers.items()):
            around(layer.impl, "forward")(self._forward_for(index, by_layer[name]))
        around(self.runner, "prepare_attn")(self._prepare)
        if not on_cpu():  # where weights are repacked
            around(self.runner, "on_target_weights_replaced")(self._follow_weights)
        self.attending = True  # in warm-up, so that the uneven kernel is compiled

    @torch.inference_mode()
    def _follow_weights(self, notify: Callable[[], None]) -> None:
        notify()
        model = self.runner.get_model()
        self.output_metric.copy_(output_metric(model, self.layers, self.runner.device))

    def _forward_for(self, index: int, group: Any) -> Callable[..., Any]:
        def forward(
            attend: Callable[..., Any],
            layer: Any,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            kv_cache: Tensor,
            attn_metadata: Any,
            output: Tensor,
            **kwargs: Any,
        ) -> Any:
            if self.recording or self.captured:
                self.queries.record(index, query)
            result = attend(layer, query, key, value, kv_cache, attn_metadata, output, **kwargs)
            if self.uneven and attn_metadata is not None and (self.attending or self.captured):
                table = self.tables[group] if self._joined is None else self._joined
                self.uneven.attend(self.cache, index, table, query, layer.impl.scale, output)
            return result

        return forward

    def _shorten(self, group: Any) -> None:
        """Show a group's builder physical lengths. The runner's stay logical, for its sampler."""
        builder, lengths = group.get_metadata_builder(), torch.zeros_like(self.hidden)

        def physical(common: Any) -> Any:
            if common.seq_lens.data_ptr() == lengths.data_ptr():  # a capture that calls `build`
                return common
            count = len(common.seq_lens)
            self._shortened.add(group)
            self.tables[group] = table = common.block_table_tensor
            if self._joined is not None and self.attending:
                self._joined[: len(table)].narrow(1, self._columns[group], table.shape[1]).copy_(
                    table
                )
            torch.sub(common.seq_lens, self.hidden[:count], out=lengths[:count])
            common = common.replace(seq_lens=lengths[:count], _num_computed_tokens_cache=None)
            if (hidden := self.hidden_on_host) is not None:
                common.seq_lens_cpu_upper_bound = on_host = common.seq_lens_cpu_upper_bound.clone()
                on_host[: len(hidden)] -= hidden
                common.max_seq_len = int(on_host.max())
            return common

        @around(builder, "build")
        def _(
            build: Any, common_prefix_len: int, common_attn_metadata: Any, *a: Any, **k: Any
        ) -> Any:
            return build(common_prefix_len, physical(common_attn_metadata), *a, **k)

        # A composite backend captures without its `build`.
        @around(builder, "build_for_cudagraph_capture")
        def _(build: Any, common_attn_metadata: Any) -> Any:
            return build(physical(common_attn_metadata))

    def _hide(self, hidden: np.ndarray) -> None:
        self._shortened.clear()
        self.hidden_on_host = torch.from_numpy(hidden.astype(np.int32))
        self.hidden[: len(hidden)] = self._upload(hidden)

    def _reveal(self) -> None:
        if self.hidden_on_host is not None:
            self.hidden.zero_()
        self.hidden_on_host = None

    @contextlib.contextmanager
    def _hiding(self, hidden: np.ndarray) -> Iterator[None]:
        self._hide(hidden)
        yield
        self._reveal()

    def begin(self, output: Any) -> None:
        """Before the runner sees the step."""
        self.step = getattr(output, "kvevict", None) or Step()
        for request_id in (*output.finished_req_ids, *(output.preempted_req_ids or ())):
            self.held.pop(request_id, None)
            self._loans.pop(request_id, None)
        self.added = [new.req_id for new in output.scheduled_new_reqs]
        for new in output.scheduled_new_reqs:
            if plan := self.step.started.get(new.req_id):
                seed = (new.sampling_params.seed or 0) % 2**63
                self.held[new.req_id] = Held(plan, seed)

    def _index(self, request_id: str) -> int:
        return self.runner.req_states.req_id_to_index[request_id]

    def _refresh(self, request_id: str, uneven: bool = False) -> None:
        index, held = self._index(request_id), self.held.get(request_id)
        self.evicted[index] = held.plan.evicted(held.cut) if held else 0
        self.rings[index], self.uneven_capacity[index] = self._loans.get(request_id, NO_RING), 0
        if uneven and self.uneven and held and held.positions is not None:
            self.uneven_capacity[index] = held.plan.capacity
            self.uneven.assign(index, held.positions)

    def _prepare(self, prepare: Callable[..., Any], batch: Any) -> Any:
        """Redirect the step's cache writes, in place: the forward context aliases them."""
        tables, slot_mappings = prepare(batch)
        for request_id in self.added:
            self._refresh(request_id)
        for request_id, ring in self.step.rings.items():
            self.rings[self._index(request_id)] = self._loans[request_id] = ring
        self.prepared = True
        if not self.held:
            self.attending = False
            return tables, slot_mappings
        requests, counts = batch.idx_mapping_np, batch.num_scheduled_tokens
        starts, bounds = batch.num_computed_tokens_np, batch.query_start_loc_np
        row = np.arange(len(requests)).repeat(counts)
        request, ends = requests[row], starts + counts
        position = np.arange(len(row)) + (starts - bounds[: len(requests)])[row]
        slot = position - self.evicted[request]

        size, rings = self.queries.ring, self.rings[request]
        wanted = (rings != NO_RING) & (position >= (ends - size)[row])
        destination = np.where(wanted, rings * size + position % size, self.queries.trash)
        for task in self.step.tasks:
            if task.spill is not None:
                last = bounds[batch.req_ids.index(task.request_id) + 1]
                spilled = self._spill_rows(task)
                destination[last - len(spilled) : last] = spilled
        self.recording = bool((destination != self.queries.trash).any())
        if self.recording:
            self.queries.expect(self._upload(destination))

        hidden, capacity = self.evicted[requests], self.uneven_capacity[request]
        self.attending = bool(capacity.any())
        if self.uneven and self.attending:
            added = np.where(capacity, slot + 1 - capacity, 0)
            self.uneven.tokens[:, : len(row)] = self._upload(
                np.stack([request, row, capacity, added])
            )
            hidden = np.where(self.uneven_capacity[requests], starts, hidden)  # leave it no work
        if hidden.any():
            self._hide(hidden)
            rows, blocks, offsets = self._upload(np.stack([row, *np.divmod(slot, self.block_size)]))
            for group in self.group_ids:
                found = tables[group][rows, blocks]
                torch.add(
                    offsets, found, alpha=self.block_size, out=slot_mappings[group, : len(row)]
                )
        return tables, slot_mappings

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch_utils.async_tensor_h2d(values, self.runner.device)

    def finish(self) -> None:
        """After the forward pass, outside any graph."""
        if self.hidden_on_host is not None and self._shortened != self.tables.keys():
            raise RuntimeError("KV eviction: the runner bypassed an attention builder")
        if self.step.tasks:
            if not self.prepared:
                raise RuntimeError("KV eviction: the runner bypassed prepare_attn")
            jobs = [self._job(task) for task in self.step.tasks]
            with self.stopwatch.lap():
                self.compactor.run(jobs)
            for task, job in zip(self.step.tasks, jobs, strict=True):
                if task.returns_ring:
                    self._loans.pop(task.request_id, None)
                if task.cut:
                    self._refresh(task.request_id, job.uneven)
        # Dummy runs, as for an idle data-parallel rank, must find nothing left over.
        if self.recording:
            self.queries.reset()
        if self.uneven and self.attending:
            self.uneven.tokens.zero_()
        self._reveal()
        self.recording = self.attending = self.prepared = False

    def _spill_rows(self, task: Task) -> range:
        if task.spill is None:
            return range(0)
        first = self.queries.first_spill + task.spill
        return range(first, first + task.end - max(task.start, task.first_query))

    def _job(self, task: Task) -> Job:
        ring, spilled = self.queries.ring, self._spill_rows(task)
        base = int(self.rings[self._index(task.request_id)]) * ring
        in_ring = [base + p % ring for p in range(task.first_query, task.end - len(spilled))]
        pages, targets = self._pages(task.blocks), task.targets and self._pages(task.targets)
        return Job(
            self.held[task.request_id], task.end, pages, [*in_ring, *spilled], task.cut, targets
        )

    def _pages(self, blocks: list[list[int]]) -> list[list[int]]:
        """A backend may split each of the scheduler's blocks into several pages."""
        split = self.block_size // self.cache.page_size
        return [[block * split + i for block in group for i in range(split)] for group in blocks]

    def _read_queries(self, layers: slice, rows: Tensor) -> Tensor:
        return self.queries.scaled(layers, rows, self.scales, self.shape.kv_heads)
