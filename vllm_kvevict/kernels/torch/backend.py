"""Implements `Kernels` in torch, one task at a time."""

from torch import Tensor

from vllm_kvevict.cache.cached_layers import CachedLayers
from vllm_kvevict.cache.ops import EntryOps
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.base import AttentionSizes, OwnAttention
from vllm_kvevict.kernels.ragged import RaggedBatch
from vllm_kvevict.kernels.torch import move, score, select, sketch
from vllm_kvevict.kernels.torch.ops import TorchOps
from vllm_kvevict.kernels.torch.support import tiles


class TorchKernels:
    """Has no scorers of its own: in torch, the policies' classes are the scorers."""

    name = "torch"
    can_score = False
    min_memory_bytes = 2

    def __init__(self, layers: CachedLayers) -> None:
        self.layers = layers
        self.ops: EntryOps = TorchOps(layers.cache)

    def update_metric(self) -> None:
        """Do nothing, as policies read `layers.mean_metric` itself."""

    def expect_queries(self, tokens: Tensor, tables: Tensor, rows: Tensor, places: Tensor) -> None:
        self.layers.queries.expect(tokens, tables, rows, places)

    def record(self, layer: int, query: Tensor) -> None:
        self.layers.queries.record(layer, query)

    def score(self, batch: RaggedBatch) -> None:
        raise NotImplementedError("in torch, the policy scores")

    def own_attention(self, sizes: AttentionSizes) -> OwnAttention:
        raise NotImplementedError("torch has no such attention that a graph can replay")

    def list_entries(self, batch: RaggedBatch) -> None:
        for tile in tiles(self.layers, batch):
            score.list_entries(self.layers, batch, tile)

    def select(self, batch: RaggedBatch) -> None:
        for tile in tiles(self.layers, batch):
            if tile.task.evicts:
                select.select(self.layers, batch, tile)

    def sketch(self, batch: RaggedBatch) -> None:
        sizes = [task.num_entries for task in batch.tasks]
        by_task = zip(batch.tasks, batch.rows.split(sizes), batch.ranks.split(sizes), strict=True)
        for task, rows, ranks in by_task:
            sketch.write(self.layers, task, rows[ranks != c.SURVIVES])

    def move(self, batch: RaggedBatch) -> None:
        for tile in tiles(self.layers, batch):
            if tile.task.evicts:
                move.move(self.layers, batch, tile)
            else:
                move.save_memory(self.layers, batch, tile)
