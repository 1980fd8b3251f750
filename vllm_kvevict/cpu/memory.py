"""Hints to Linux that spare a step its page faults and TLB misses. Neither changes a result."""

import ctypes
import mmap

from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """By default glibc gives each activation's memory back, and the next layer faults it in."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        _libc.mallopt(M_TRIM_THRESHOLD, 512 << 20)


def use_huge_pages(view: Tensor) -> None:
    """For the allocation behind `view`, which must hold only zeros: they are written afresh."""
    storage = view.untyped_storage()
    start = -(-storage.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    length = max(storage.data_ptr() + storage.nbytes() - start, 0) // HUGE_PAGE * HUGE_PAGE
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTNEED):
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
    storage.fill_(0)  # type: ignore[attr-defined]
