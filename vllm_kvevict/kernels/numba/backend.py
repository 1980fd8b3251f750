"""Implements `Kernels` with numba, for the CPU platform: float entries and plain attention."""

import numpy as np
import torch
from torch import Tensor

from vllm_kvevict.cache.cached_layers import CachedLayers
from vllm_kvevict.cache.ops import EntryOps
from vllm_kvevict.kernels.base import AttentionSizes, OwnAttention
from vllm_kvevict.kernels.numba import move, record, score, select, sketch
from vllm_kvevict.kernels.numba.metadata import side_pool
from vllm_kvevict.kernels.numba.ops import NumbaOps
from vllm_kvevict.kernels.numba.own_attention import NumbaOwnAttention
from vllm_kvevict.kernels.numba.support import array
from vllm_kvevict.kernels.numba.votes import metric_panels
from vllm_kvevict.kernels.ragged import RaggedBatch


class NumbaKernels:
    name = "numba"
    can_score = True
    min_memory_bytes = 4

    def __init__(self, layers: CachedLayers) -> None:
        self.layers = layers
        self.ops: EntryOps = NumbaOps(layers.cache)
        cache = layers.cache
        layout = layers.queries.layout
        self._origins = cache.origins.numpy().ravel()
        self._words = cache.flat_as(torch.int64).numpy()
        self._floats = cache.flat_as(torch.float32).numpy()
        self._side = side_pool(layers)
        self._data = array(cache.data)
        self._queries = array(layers.queries.flat)
        unwritten = array(layers.queries.flat.new_full((1,), layers.queries.unwritten))
        destinations = layers.queries.destinations.numpy()
        self._for_marks = (destinations, self._queries, layers.queries.unit, unwritten)
        self._query_layout = (
            layout.num_queries_per_kv,
            layout.query_size,
            layout.pieces_per_slot,
            layout.slots_per_query,
            layers.queries.unit,
        )
        self.update_metric()

    def update_metric(self) -> None:
        self._metric = metric_panels(self.layers.mean_metric)

    def own_attention(self, sizes: AttentionSizes) -> OwnAttention:
        return NumbaOwnAttention(self.layers, sizes)

    def expect_queries(self, tokens: Tensor, tables: Tensor, rows: Tensor, places: Tensor) -> None:
        arrays = (each.numpy() for each in (tokens, tables, rows, places))
        record.expect(*arrays, *self._for_marks, *self._side[:3])

    def record(self, layer: int, query: Tensor) -> None:
        self.layers.queries.record(layer, query)

    def list_entries(self, batch: RaggedBatch) -> None:
        score.list_entries(
            *map(array, (batch.table, batch.segments, batch.positions, batch.rows)),
            batch.policy_memory.numpy(),
            batch.page_index.numpy(),
            self._words,
            self._floats,
            *self._side,
        )

    def score(self, batch: RaggedBatch) -> None:
        queries = self.layers.queries
        score.score(
            *map(array, (batch.table, batch.segments, batch.positions, batch.rows)),
            batch.scores.numpy(),
            batch.policy_memory.numpy(),
            batch.norms.numpy(),
            self._data,
            self._queries,
            self._query_layout,
            *self._side[:3],
            self.layers.scales.numpy(),
            self._metric,
            queries.all_recorded.numpy(),
            queries.unwritten,
        )
        queries.assert_recorded()

    def select(self, batch: RaggedBatch) -> None:
        arrays = map(array, (batch.table, batch.segments, batch.positions, batch.ranks))
        select.select(*arrays, len(self._origins))

    def sketch(self, batch: RaggedBatch) -> None:
        assert self.layers.host
        sketch.sketch(
            *map(array, (batch.table, batch.segments, batch.rows, batch.ranks)),
            self._data,
            array(self.layers.host.data.flatten(1, 2)),
            self._floats.view(np.int32),
            self._floats,
            *self._side,
        )

    def move(self, batch: RaggedBatch) -> None:
        move.move(
            *map(array, (batch.table, batch.segments, batch.positions, batch.rows, batch.ranks)),
            batch.policy_memory.numpy(),
            batch.holes.numpy(),
            batch.page_index.numpy(),
            self._words,
            self._floats,
            self._side,
        )
