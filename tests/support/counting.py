"""Counts the launches and the bytes of evictions at real models' sizes.

Nothing is measured on a device: the real code runs on meta tensors. That leaves out the workspace
of torch's sort and the allocator's fragmentation.
"""

import contextlib
import functools
import itertools
import weakref
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton import JITFunction

from vllm_kvevict.cache.attention_params import AttentionParams
from vllm_kvevict.cache.cached_layers import CachedLayers
from vllm_kvevict.cache.formats import EntryFormat
from vllm_kvevict.cache.host_tier import HOST_PAGE_SIZE, HostTier
from vllm_kvevict.cache.page_tables import PageTables
from vllm_kvevict.cache.paged import PagedCache
from vllm_kvevict.cache.query_buffer import QueryBuffers, QueryLayout
from vllm_kvevict.engine.scheduler.request_state import RequestState
from vllm_kvevict.eviction.footprint import Footprint, tile_size_for_batch
from vllm_kvevict.eviction.pipeline import Pipeline
from vllm_kvevict.eviction.task import EvictionTask, QueryBuffer, TaskKind
from vllm_kvevict.kernels.base import AttentionSizes, backend
from vllm_kvevict.kernels.triton import attention
from vllm_kvevict.planning.inputs import Limits, Prompt
from vllm_kvevict.planning.plan import SlotSizes
from vllm_kvevict.planning.planner import MAX_BUFFER_SLOTS, plan_request
from vllm_kvevict.planning.settings import ServerSettings, Settings

GIB = 2**30
BLOCK = 16
WINDOW = 32
MAX_NUM_SEQS = 1024
MAX_NUM_TOKENS = 8192
MULTIPROCESSORS = 132
DEVICE_BYTES = 79.6 * GIB
"""An 80 GB H100."""
ENGINE_BYTES = 6 * GIB
"""An allowance for vLLM's own context, graphs, activations and margin."""
STEPS = {
    "2 requests": [(2048, 1024)] * 2,
    "8 capacities": [(2048, 128 * i) for i in range(1, 9)],
    "256 requests": [(1136, 1024)] * 256,
    "a 128K prompt": [(131000, 4096)],
}
"""The prompt and the capacity of each request that evicts in one step."""


@dataclass(frozen=True)
class Model:
    """Describes a model as one of its GPUs holds it, in bfloat16."""

    parameters: float
    layers: int
    heads: int
    kv_heads: int
    hidden_size: int
    mlp_size: int
    max_model_len: int
    head_size: int = 128

    @property
    def footprint(self):
        return Footprint(
            num_layers=self.layers,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            entry_bytes=4 * self.head_size,
            projection_bytes=4 * self.heads * self.head_size * self.hidden_size,
            max_model_len=self.max_model_len,
        )

    @property
    def headroom(self):
        """The least that vLLM keeps for activations: an MLP's three, its input and the residual."""
        return 2 * MAX_NUM_TOKENS * (3 * self.mlp_size + 2 * self.hidden_size)

    @property
    def stock_pool(self):
        return int(DEVICE_BYTES - ENGINE_BYTES - 2 * self.parameters)

    @functools.cached_property
    def standing_bytes(self):
        """Count what a worker always holds: the metric, page tables and attention's parts."""
        pipeline = self.pipeline(BLOCK)
        layers = pipeline.layers
        num_pages = MAX_BUFFER_SLOTS // BLOCK + 1
        with ByteCounter() as counter:
            held = (self.own_attention(pipeline), PageTables(layers, MAX_NUM_SEQS, num_pages))
        assert held
        return counter.peak + layers.mean_metric.nbytes + layers.queries.destinations.nbytes

    @property
    def pool_tokens(self):
        ours = self.footprint
        num_bytes = self.stock_pool - self.standing_bytes
        return ours.pool_within(num_bytes, self.headroom) // ours.token_bytes

    @property
    def scratch_bytes(self):
        return self.footprint.scratch_bytes(self.pool_tokens)

    @property
    def share_lost(self):
        """Return the share of stock vLLM's pool that is lost while nothing is evicted."""
        return 1 - self.pool_tokens * self.footprint.token_bytes / self.stock_pool

    def share_lost_at(self, capacity, block_size=BLOCK):
        """The same when `readahead` requests fill it, whose side blocks then count as lost."""
        plan = self.plan("readahead", 8 * capacity, capacity)
        plan = replace(plan, sizes=replace(plan.sizes, block_size=block_size))
        state = RequestState(plan, 2**20)
        state.advance(plan.first_eviction)
        ends = range(plan.first_eviction + 1, plan.first_eviction + plan.interval + 1)
        for_metadata = state.num_metadata_blocks_after(state.next_eviction)
        side = sum(state.num_buffer_blocks(end) + for_metadata for end in ends)
        entries = sum(-(-(end - state.next_eviction.num_evicted) // block_size) for end in ends)
        return 1 - (1 - self.share_lost) * entries / (entries + side)

    def plan(self, policy, prompt, capacity, dtype=torch.bfloat16):
        layout = self._query_layout(torch.bfloat16, dtype)
        limits = Limits(
            2**30,
            SlotSizes(BLOCK, layout.slot_bytes, layout.slots_per_query, 0, self.head_size),
            WINDOW,
            uneven=True,
            has_head_scores=True,
            score_bytes=2,
        )
        asked = Settings(policy=policy, capacity=capacity)
        return plan_request(asked, ServerSettings(), limits, Prompt(prompt, 2**20))

    def _query_layout(self, query_dtype, cache_dtype):
        slot_bytes = 2 * self.head_size * cache_dtype.itemsize
        return QueryLayout(self.heads // self.kv_heads, self.head_size, query_dtype, slot_bytes)

    def pipeline(self, pool_tokens, kernels="triton", device="meta", dtype=torch.bfloat16):
        """An fp8 cache has scales and bfloat16 queries. Other queries have the cache's type."""
        size = self.head_size
        entry = EntryFormat(size, dtype)
        layout = self._query_layout(torch.bfloat16 if entry.quantized else dtype, dtype)
        with torch.device(device):
            shape = (self.layers, pool_tokens // BLOCK + 1, self.kv_heads, BLOCK, 2 * size)
            pool = torch.zeros(shape, dtype=torch.uint8 if entry.quantized else dtype)
            cache = PagedCache(pool.unbind(), entry)
            metric = torch.eye(size).repeat(self.layers, self.kv_heads, 1, 1)
            scales = torch.ones(self.layers, self.kv_heads, 3) if entry.quantized else None
            layers = CachedLayers(
                cache=cache,
                queries=QueryBuffers(cache, layout, [0] * self.layers, MAX_NUM_TOKENS),
                cache_groups=torch.zeros(self.layers, dtype=torch.int64),
                scales=torch.full((self.layers,), size**-0.5),
                mean_metric=metric,
                metric_by_head=functools.partial(self._metric_by_head, metric),
                params=AttentionParams(qkv_scales=scales),
                head_scores=torch.rand(self.layers, self.kv_heads),
                host=HostTier(cache, lambda size: pool.new_empty(size, dtype=torch.uint8)),
            )
        pipeline = Pipeline(backend(kernels)(layers))
        pipeline.scratch_bytes = self.footprint.scratch_bytes(pool_tokens)
        return pipeline

    def _metric_by_head(self, mean, *tile):
        """As `OutputMetric` does, this widens one layer's projection at a time."""
        group = self.heads // self.kv_heads
        mean.new_empty(mean[tile].shape[1], group, self.hidden_size, self.head_size)
        return mean[tile][:, :, None].repeat(1, 1, group, 1, 1)

    def own_attention(self, pipeline):
        sizes = AttentionSizes(MAX_NUM_TOKENS, MAX_NUM_SEQS, self.max_model_len)
        if pipeline.layers.cache.device.type != "meta":
            return pipeline.kernels.own_attention(sizes)
        with mock.patch.object(attention, "num_multiprocessors", lambda device: MULTIPROCESSORS):
            return pipeline.kernels.own_attention(sizes)


MODELS = {
    "Llama-3.1-8B": Model(8.03e9, 32, 32, 8, 4096, 14336, 131072),
    "Qwen3-4B-2507": Model(4.02e9, 36, 32, 8, 2560, 9728, 262144),
    "Qwen3-32B": Model(32.8e9, 64, 64, 8, 5120, 25600, 40960),
    "Llama-3.3-70B, TP=2": Model(70.6e9 / 2, 80, 32, 4, 8192, 14336, 131072),
    "Llama-3.3-70B, TP=4": Model(70.6e9 / 4, 80, 16, 2, 8192, 7168, 131072),
}


def _storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


class ByteCounter(TorchDispatchMode):
    """Finds the most bytes that were alive at once, of the tensors made within it."""

    live = 0
    peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = {id(each) for each in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


class LaunchCounter(TorchDispatchMode):
    """Counts each operation that touches data as one launch. A GPU may need several for it."""

    launches = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        on_device = any(each.device.type == "meta" for each in _storages((args, result)))
        self.launches += on_device and not op.is_view and "empty" not in op.__name__
        return result


@contextlib.contextmanager
def listing_kernels():
    """List Triton's kernels, and launch none."""
    launched = []
    with mock.patch.object(JITFunction, "run", lambda self, *a, **k: launched.append(self)):
        yield launched


def next_task(request, first_page=1):
    """Return a request's next eviction, in pages that follow each other from `first_page` on."""
    plan = request.plan
    end = plan.next_eviction(request.last_eviction).position
    num_added = end - request.last_eviction
    size = max(plan.buffer_size(end), 1)
    counts = (
        plan.num_sketch_blocks(end)
        if plan.recalls
        else plan.num_metadata_blocks(plan.capacity, plan.capacity),
        plan.sizes.blocks_for_queries(size),
        -(-(request.kept.mean_count + num_added) // BLOCK),
    )
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=first_page))
    metadata, buffer, pages = ([range(*each)] for each in bounds)
    first_host_page = first_page * BLOCK // HOST_PAGE_SIZE
    num_host_pages = -(-(end - plan.capacity) // HOST_PAGE_SIZE) * plan.recalls
    return EvictionTask(
        request,
        TaskKind.EVICT,
        end,
        pages,
        pages if request.last_eviction else [pages[0][: plan.capacity // BLOCK + 1]],
        metadata,
        QueryBuffer(buffer, size),
        num_new_queries=min(size, num_added) if plan.accumulates else 0,
        host_pages=range(first_host_page, first_host_page + num_host_pages),
    )


def count_launches(model, policy, step):
    """Return the launches of the prompts' eviction or of the next, whichever has more."""
    pipeline = model.pipeline(model.pool_tokens)
    pipeline.scratch_bytes = max(pipeline.scratch_bytes, model.headroom)
    requests = [pipeline.new_request(model.plan(policy, *each)) for each in step]
    counts = []
    for _ in range(2):
        with listing_kernels() as launched, LaunchCounter() as counter:
            pipeline.run(list(map(next_task, requests)))
        counts.append(counter.launches + len(launched))
    return max(counts)


def count_scratch(pipeline, plan, num_requests=1):
    """Return the peak bytes of the prompts' eviction and the next. Nothing may stay."""
    requests = [pipeline.new_request(plan) for _ in range(num_requests)]
    with listing_kernels(), ByteCounter() as counter:
        for _ in range(2):
            pipeline.run(list(map(next_task, requests)))
        assert not counter.live
        return counter.peak


def _expensive_steps(model, pipeline):
    """Yield (requests, prompt, capacity): the longest request, and batches that fill a tile."""
    longest = min(model.max_model_len, model.pool_tokens)
    yield from ((1, longest, capacity) for capacity in (1024, longest * 8 // 9))
    cache = pipeline.layers.cache
    tile_size = tile_size_for_batch(pipeline.scratch_bytes, cache, pipeline.max_tile_size)
    for capacity in (64, 1024):
        prompt = capacity + max(capacity // 8, 16)
        yield min(tile_size // model.kv_heads // model.head_size // prompt, 128), prompt, capacity
    yield 1, 512, 64  # more queries than keys


def max_scratch(model, policy_names):
    pipeline = model.pipeline(model.pool_tokens)
    return max(
        count_scratch(pipeline, model.plan(name, prompt, capacity), count)
        for name in policy_names
        for count, prompt, capacity in _expensive_steps(model, pipeline)
    )
