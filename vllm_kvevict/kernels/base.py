"""Declares what a back end implements: the steps of an eviction, and attention after it."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vllm_kvevict.cache.cached_layers import CachedLayers, Pages
from vllm_kvevict.cache.host_tier import HOST_PAGE_SIZE
from vllm_kvevict.cache.kept import KeptEntries
from vllm_kvevict.cache.ops import EntryOps
from vllm_kvevict.cache.page_tables import PageTables
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.ragged import RaggedBatch

BACKENDS = {
    "torch": "torch.backend:TorchKernels",
    "numba": "numba.backend:NumbaKernels",
    "triton": "triton.backend:TritonKernels",
}
"""They are imported by name, as a machine may lack either compiler."""


class Kernels(Protocol):
    """Scores, selects and moves the entries of a batch. Only torch's makes the host wait."""

    name: str
    layers: CachedLayers
    ops: EntryOps
    """What policies that score in torch compute with."""
    can_score: bool
    """Whether `score` has the built-in scorers for these layers."""
    min_memory_bytes: int
    """The least `KeptEntries.memory_bytes` that it can read and write."""

    def update_metric(self) -> None:
        """Follow `layers.mean_metric`, which changes with the model's weights."""

    def expect_queries(self, tokens: Tensor, tables: Tensor, rows: Tensor, places: Tensor) -> None:
        """Do what `QueryBuffers.expect` does."""

    def record(self, layer: int, query: Tensor) -> None:
        """Do what `QueryBuffers.record` does. A graph can replay it."""

    def list_entries(self, batch: RaggedBatch) -> None:
        """Fill in each segment's bounds, and its entries' positions, rows and memory."""

    def score(self, batch: RaggedBatch) -> None:
        """Score each task's entries with its built-in scorer, if `can_score`."""

    def select(self, batch: RaggedBatch) -> None:
        """Mark the survivors: protected entries, and then the best within each task's budget.

        Of equal scores the later entry wins, and between segments the earlier segment.
        """

    def sketch(self, batch: RaggedBatch) -> None:
        """Copy the entries that do not survive to the host tier, and write their sketches."""

    def move(self, batch: RaggedBatch) -> None:
        """Compact the survivors into the slots that each request keeps, and write their metadata.

        A survivor that lies in such a slot stays. The others take the vacant ones in order, which
        keeps them in their own head if counts are even. So no entry lands on one that is needed.
        A task that does not evict only writes the policy's memory.
        """

    def own_attention(self, sizes: "AttentionSizes") -> "OwnAttention":
        """Return this back end's attention for uneven counts and sketches."""


def backend(name: str) -> Callable[[CachedLayers], Kernels]:
    """Import a back end's class."""
    return pkgutil.resolve_name(f"{__package__}.{BACKENDS[name]}")


@dataclass(frozen=True)
class AttentionSizes:
    max_num_tokens: int
    max_num_seqs: int
    max_model_len: int


class OwnAttention(ABC):
    """Computes attention for the requests that vLLM's backend cannot serve.

    Under uneven counts, a request's metadata lists what each head kept. Entries added since then
    follow in the head's own slots, from `capacity` on. So nothing is padded, and the cache is
    written as usual.

    Under `recall`, a query also attends to the sketches. Each class's best sketch is a candidate,
    by its largest weight in any query head. The `fetch` best of those are read from the host tier.
    """

    max_split_sequences = 1
    """With more tokens times KV heads than this, a kernel may take another path."""

    def __init__(self, layers: CachedLayers, sizes: AttentionSizes) -> None:
        self.layers = layers
        cache = layers.cache
        num_sketches = sizes.max_model_len if layers.host else 0
        num_bytes = KeptEntries(mean_count=sizes.max_model_len).num_bytes
        num_slots = -(-num_bytes // cache.slot_bytes)
        if layers.host:
            num_slots = layers.sketch_layout.num_slots(num_bytes, num_sketches)
        self.metadata = PageTables(layers, sizes.max_num_seqs, num_slots // cache.page_size + 1)
        num_host_pages = num_sketches // HOST_PAGE_SIZE + 1
        self.host_pages = PageTables(layers, sizes.max_num_seqs, num_host_pages, by_group=False)
        size = (1 + sizes.max_num_tokens, c.TOKEN_WIDTH)
        self.tokens = torch.zeros(size, dtype=torch.int64, device=layers.cache.device)
        """Describes the step's tokens of those requests. `columns` names its columns."""

    def set_pages(self, req_index: int, metadata: Pages, host_pages: Sequence[int]) -> None:
        """Change a request's tables, at the next `expect`."""
        self.metadata.set(req_index, metadata)
        if host_pages:
            self.host_pages.set(req_index, [host_pages])

    def expect(self, tokens: np.ndarray) -> None:
        """Upload the step's `[tokens, TOKEN_WIDTH]`, and the page tables that have changed."""
        count = np.full((1, c.TOKEN_WIDTH), len(tokens))
        self.tokens[: 1 + len(tokens)] = self.layers.upload(np.concatenate([count, tokens]))
        self.metadata.flush()
        self.host_pages.flush()

    def reset(self) -> None:
        self.tokens[0].zero_()

    @abstractmethod
    def attend(self, layer: int, table: Tensor, query: Tensor, scale: float, out: Tensor) -> None:
        """Overwrite `out` `[tokens, heads, head_size]` for the tokens that it serves.

        `table` is the layer's page table. Shapes and addresses are fixed, so a graph can replay it.
        """
