"""Reads and writes a request's metadata in torch. `cache.kept` describes its layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_kvevict.cache.cached_layers import CachedLayers, Pages
from vllm_kvevict.cache.kept import (
    HEADER_BYTES,
    MAX_POSITION,
    MEMORY_DTYPES,
    POSITION_BITS,
    KeptEntries,
)


class Metadata:
    """Holds a copy of some layers' metadata. Its three parts are `[layers, kv_heads, items]`."""

    def __init__(self, layers: CachedLayers, some: slice, kept: KeptEntries, pages: Pages) -> None:
        cache = layers.cache
        self._slots = cache.rows_as(torch.uint8)
        num_slots = -(-kept.num_bytes // cache.slot_bytes)
        self._rows = cache.rows(some, layers.page_tables([pages]), 0, num_slots)[0]
        self._bytes = F.pad(self._slots[self._rows].flatten(2), (0, 0 if num_slots else 8))
        self.header = self._bytes[..., :HEADER_BYTES].view(torch.int32)
        self.entries = self._bytes.view(torch.int64)[..., 1 : 1 + kept.num_listed]
        floats = self._bytes[..., kept.memory_offset :].view(MEMORY_DTYPES[kept.memory_bytes])
        self.memory = floats[..., : kept.num_remembered]

    def positions_and_rows(self) -> tuple[Tensor, Tensor]:
        entries = self.entries.flatten()
        return entries & MAX_POSITION, entries >> POSITION_BITS

    def set_entries(self, positions: Tensor, rows: Tensor, counts: Tensor) -> None:
        """List these entries, of which each head has its count."""
        self.entries.copy_((rows << POSITION_BITS | positions).view_as(self.entries))
        self.header.copy_(torch.stack([counts.cumsum(0) - counts, counts], -1).view_as(self.header))

    def write(self) -> None:
        """Store the copy in the side blocks."""
        if self._rows.numel():
            self._slots.index_put_((self._rows,), self._bytes.view(*self._rows.shape, -1))
