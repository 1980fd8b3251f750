"""Describes the metadata of the entries that a request kept, which lies in its side blocks.

Each head's side slots are read as one run of bytes, with three parts:

1. Two int32s: where the head's entries begin in the request's list, and how many it has.
2. An equal share of that list, in which heads follow each other, each oldest first. An entry is an
   int64: its row in the `PagedCache`, shifted up by `POSITION_BITS`, plus its position.
3. An equal share of the policy's memory in the same order, as float32s or bfloat16s.

The first `num_implicit` entries of each head are not listed. They are a protected prefix whose
blocks may be shared: each lies in the slot of its position, and needs no score.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

HEADER_BYTES = 8
ENTRY_BYTES = 8
MEMORY_DTYPES = {4: torch.float32, 2: torch.bfloat16}
POSITION_BITS = 24
MAX_POSITION = 2**POSITION_BITS - 1
POSITION_BYTES = 4
"""What a position takes in a handover."""


@dataclass(frozen=True)
class KeptEntries:
    """Holds what the host knows of a request's metadata. Counts are means over the heads.

    With even counts, each head's entries fill its own leading slots. With uneven counts the
    request owns the same slots, but a listed entry may lie in any of them.
    """

    num_implicit: int = 0
    mean_count: int = 0
    """The entries that the last eviction left, or 0 before the first."""
    num_with_memory: int = 0
    """The leading entries that the policy has scored or accumulated. It may pass `mean_count`."""
    uneven: bool = False
    memory_bytes: int = 4
    """What each float of the policy's memory takes."""

    @property
    def num_listed(self) -> int:
        return max(self.mean_count - self.num_implicit, 0)

    @property
    def num_remembered(self) -> int:
        """Count the floats of the policy's memory that are stored."""
        return max(self.num_with_memory - self.num_implicit, 0)

    @property
    def memory_offset(self) -> int:
        return HEADER_BYTES + ENTRY_BYTES * self.num_listed

    @property
    def num_bytes(self) -> int:
        """Count the bytes in each head's side slots."""
        if not self.mean_count and not self.num_remembered:
            return 0
        return self.memory_offset + self.memory_bytes * self.num_remembered


@dataclass(frozen=True)
class PaddedEntries:
    """Holds entries as `[layers, kv_heads, tokens]`. Shorter heads are padded on the left."""

    positions: Tensor
    """Padding is -1."""
    rows: Tensor
    """Padding is the row of another entry, so it can be read."""
    policy_memory: Tensor
    """Padding is 0."""

    @classmethod
    def of(
        cls, positions: Tensor, rows: Tensor, memory: Tensor, lengths: Tensor
    ) -> "PaddedEntries":
        """Pad flat arrays whose heads have these `[layers, kv_heads]` lengths. The host waits."""
        width = int(lengths.max())
        present = lengths.new_ones(width).cumsum(0) > width - lengths[..., None]
        return cls(
            positions.new_full(present.shape, -1).masked_scatter_(present, positions),
            rows[:1].expand_as(present).masked_scatter(present, rows),
            memory.new_zeros(present.shape).masked_scatter_(present, memory),
        )
