"""How a layer stores an entry. A cut moves rows as they are, and decodes them only to score."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

Read = Callable[[slice], Tensor]
"""Gives some channels of the rows in question, `[..., channels]`, as they are stored."""


@dataclass(frozen=True)
class EntryFormat:
    """A key followed by its value, in a float type. Other formats are subclasses."""

    head_size: int
    dtype: torch.dtype

    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.float16, torch.bfloat16)
    """The caches that are in this format."""
    compiled: ClassVar[bool] = True
    """Whether the Triton and numba kernels can read it. If not, torch scores, and evenly."""

    @property
    def width(self) -> int:
        """The elements in a row."""
        return 2 * self.head_size

    @property
    def entry_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def keys(self, read: Read) -> Tensor:
        """`[..., head_size]`, in any float type."""
        return read(slice(0, self.head_size))

    def values(self, read: Read) -> Tensor:
        return read(slice(self.head_size, self.width))


FORMATS: tuple[type[EntryFormat], ...] = (EntryFormat,)


def format_for(head_size: int, dtype: torch.dtype) -> EntryFormat | None:
    return next((kind(head_size, dtype) for kind in FORMATS if dtype in kind.dtypes), None)
