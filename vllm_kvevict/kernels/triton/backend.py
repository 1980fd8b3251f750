"""Implements `Kernels` with Triton: 7 launches for any batch, or 16 if heads compete."""

import torch
import triton
from torch import Tensor

from vllm_kvevict.cache.cached_layers import CachedLayers
from vllm_kvevict.cache.ops import EntryOps
from vllm_kvevict.cache.sketches import STRETCH
from vllm_kvevict.kernels.base import AttentionSizes, OwnAttention
from vllm_kvevict.kernels.ragged import RaggedBatch
from vllm_kvevict.kernels.torch.ops import TorchOps
from vllm_kvevict.kernels.triton import move, record, score, select, sketch
from vllm_kvevict.kernels.triton.attention import TritonOwnAttention
from vllm_kvevict.kernels.triton.ops import TritonOps, scoring_constants

BLOCK = 512
MOVE_BLOCK = 128
SKETCH_BLOCK = 32


class TritonKernels:
    """Launches one program for each segment."""

    name = "triton"
    min_memory_bytes = 2

    def __init__(self, layers: CachedLayers) -> None:
        cache = layers.cache
        self.layers = layers
        self.can_score = cache.entry.kernels_can_decode
        self.ops: EntryOps = TritonOps(cache) if self.can_score else TorchOps(cache)
        self._num_heads = cache.origins.numel()
        self._layout = (
            cache.origins,
            layers.cache_groups,
            self._num_heads,
            cache.kv_heads,
            cache.page_size,
            cache.page_stride,
            cache.slot_stride,
        )
        """The arguments with which a kernel turns slots into rows."""
        self._side = (cache.data, cache.unit_bytes, cache.slot_bytes)
        """Those with which it then finds a byte of a side block."""
        self._query_layout = {
            "QUERY_UNIT": layers.queries.unit,
            "PIECE_SIZE": layers.queries.layout.piece_size,
            "PIECES_PER_SLOT": layers.queries.layout.pieces_per_slot,
            "SLOTS_PER_QUERY": layers.queries.layout.slots_per_query,
        }
        self._basis = cache.entry.basis(cache.device)
        self.update_metric()

    def update_metric(self) -> None:
        metric = self.layers.mean_metric
        self._metric = metric if self._basis is None else self._basis @ metric @ self._basis.T
        """For the values as they are stored."""

    def own_attention(self, sizes: AttentionSizes) -> OwnAttention:
        return TritonOwnAttention(self.layers, sizes)

    def expect_queries(self, tokens: Tensor, tables: Tensor, rows: Tensor, places: Tensor) -> None:
        self.layers.queries.expect(tokens, tables, rows, places)

    def record(self, layer: int, query: Tensor) -> None:
        cache = self.layers.cache
        queries = self.layers.queries
        size = queries.layout.query_size
        first_destination = queries.cache_groups[layer] * queries.destinations.stride(0)
        record.record[(len(query),)](
            query, queries.flat, queries.destinations, cache.origins, layer, first_destination,
            cache.kv_heads, self.layers.num_queries_per_kv, query.stride(0), query.stride(1),
            **self._query_layout, QUERY_SIZE=size, BLOCK_D=triton.next_power_of_2(size),
        )  # fmt: skip

    def list_entries(self, batch: RaggedBatch) -> None:
        score.list_entries[(batch.num_segments,)](
            batch.table, batch.segments, batch.positions, batch.rows, batch.policy_memory,
            batch.page_index, *self._layout, *self._side, BLOCK,
        )  # fmt: skip

    def score(self, batch: RaggedBatch) -> None:
        layers = self.layers
        cache = layers.cache
        queries = layers.queries
        kv_heads = cache.kv_heads
        grid = (batch.num_segments,)
        constants = scoring_constants(cache, layers.params)
        # Keys that a 16-bit query's type holds exactly are multiplied in it, twice as many at once.
        is_same_type = cache.entry.quantized or cache.entry.dtype == queries.flat.dtype
        is_narrow = queries.flat.dtype.itemsize == 2 and is_same_type
        is_narrow = is_narrow and not cache.entry.has_own_scales
        if is_narrow:
            constants["BLOCK_Q"] *= 2
        if self._basis is not None:  # which takes shared memory too
            constants["BLOCK_Q"] = max(constants["BLOCK_Q"] // 2, 16)
            constants["BLOCK_N"] //= 2
        score.read_cache[grid](
            batch.table, batch.segments, batch.positions, batch.rows, batch.votes, batch.scores,
            batch.norms, cache.data, self._metric, queries.flat, layers.scales,
            queries.all_recorded, queries.unwritten, layers.params.sinks, layers.params.qkv_scales,
            self._basis, *self._layout, layers.num_queries_per_kv, **self._query_layout,
            WIDEN=not is_narrow, **constants, num_warps=8, num_stages=1,
        )  # fmt: skip
        score.score[grid](
            batch.table, batch.segments, batch.positions, batch.votes, batch.scores, batch.norms,
            batch.policy_memory, self._num_heads, kv_heads, constants["BLOCK_N"], num_stages=1,
        )  # fmt: skip
        queries.assert_recorded()

    def select(self, batch: RaggedBatch) -> None:
        grid = (batch.num_segments,)
        tables = (batch.table, batch.segments)
        size = (batch.num_segments, select.NUM_DIGITS, 16)
        counts = batch.table.new_empty(size, dtype=torch.int32)
        select.keep_quota[grid](
            *tables, batch.positions, batch.scores, batch.ranks, counts, self._num_heads, BLOCK
        )
        if any(task.budget.group_size > 1 for task in batch.tasks):
            for digit in range(select.NUM_DIGITS + 1):
                select.count_digit[grid](
                    *tables, batch.ranks, counts, self._num_heads, digit, BLOCK
                )
        select.keep_share[grid](
            *tables, batch.rows, batch.ranks, counts, batch.page_index, *self._layout, BLOCK
        )

    def sketch(self, batch: RaggedBatch) -> None:
        cache = self.layers.cache
        assert self.layers.host
        tables = (batch.table, batch.segments)
        sketch.list_evicted[(batch.num_segments,)](
            *tables, batch.rows, batch.ranks, batch.holes, self._num_heads, BLOCK
        )
        added = (task.sketched for task in batch.tasks)
        num_stretches = max(each[-1] // STRETCH - each[0] // STRETCH + 1 for each in added)
        sketch.sketch[batch.num_segments, num_stretches](
            *tables, batch.holes, cache.data, self.layers.host.address, *self._layout,
            cache.unit, cache.width, cache.unit_bytes, cache.slot_bytes, cache.head_size,
            max(triton.next_power_of_2(cache.head_size), 16), SKETCH_BLOCK, cache.entry.code,
        )  # fmt: skip

    def move(self, batch: RaggedBatch) -> None:
        cache = self.layers.cache
        grid = (batch.num_segments,)
        arrays = (batch.table, batch.segments, batch.rows, batch.ranks, batch.holes)
        move.list_holes[grid](*arrays, batch.page_index, *self._layout, BLOCK)
        move.move[grid](
            *arrays, batch.positions, batch.policy_memory, batch.page_index,
            *self._layout, *self._side, cache.unit, cache.width, MOVE_BLOCK,
        )  # fmt: skip
