"""Attention for requests whose heads and layers kept different numbers of entries.

Such a request owns the same slots as an even one: `capacity` for each layer and KV head. Its
protected prefix stays where it was written, as other requests may share those blocks. Number the
other slots in order, and the rest of each head's survivors are one run of those numbers, an extent,
wherever that happens to lie. Entries added since the cut follow in the head's own slots, from
`capacity` on. So nothing is padded, and neither the scheduler nor the cache write is affected.
"""

import numpy as np
import torch
from torch import Tensor

from vllm_kvevict.cache.paged import PagedCache


class UnevenAttention:
    """Holds each request's extents, and redoes the attention of its tokens."""

    def __init__(self, shape: tuple[int, int, int], max_tokens: int, device: torch.device) -> None:
        """`shape` is (requests, layers, KV heads)."""
        self.extents = torch.zeros(*shape, 2, dtype=torch.int64, device=device)
        """`[requests, layers, kv_heads, (start, count)]`"""
        self.tokens = torch.zeros(5, max_tokens, dtype=torch.int64, device=device)
        """For each token of the step: its request, its row in the page table, the request's
        capacity, how many entries were added since the cut, and the prefix's length. The number
        added is 0 for other tokens."""
        self.columns: Tensor | None = None
        """`[layers]`: where each layer's pages begin in a row of the table, if layers differ.
        An extent may lie in another layer's slots, and so in another cache group's pages."""

    def assign(self, request: int, positions: Tensor) -> None:
        """From `Selection.positions`, for a request with no prefix."""
        self.assign_counts(request, (positions >= 0).sum(-1))

    def assign_counts(self, request: int, counts: Tensor) -> None:
        """`[layers, kv_heads]`, without the prefix."""
        starts = counts.flatten().cumsum(0).view_as(counts) - counts
        self.extents[request] = torch.stack([starts, counts], -1)

    def attend(
        self, cache: PagedCache, layer: int, table: Tensor, query: Tensor, scale: float, out: Tensor
    ) -> None:
        """Overwrite `out` `[tokens, heads, head_size]` for the uneven tokens.

        Shapes and addresses are fixed, so a CUDA graph can replay it.
        """
        from vllm_kvevict.cache import triton_uneven

        triton_uneven.attend(
            cache, layer, table, self.extents, self.tokens, query, scale, out, self.columns
        )


class CpuUnevenAttention(UnevenAttention):
    def attend(
        self, cache: PagedCache, layer: int, table: Tensor, query: Tensor, scale: float, out: Tensor
    ) -> None:
        from vllm_kvevict.cache.numba_attention import uneven_attention
        from vllm_kvevict.cache.numba_support import array

        tokens = self.tokens.numpy()[:, : len(query)]
        chosen = np.flatnonzero(tokens[3])
        requests, rows, capacities, added, prefixes = np.ascontiguousarray(tokens[:, chosen])
        group = query.shape[1] // cache.kv_heads
        result = uneven_attention(group, cache.head_size, cache.page_size)(
            array(query.unflatten(1, (cache.kv_heads, -1)))[chosen],
            array(cache.data),
            cache.origins.numpy().ravel(),
            layer,
            (cache.page_stride, cache.slot_stride),
            table.numpy()[rows],
            self.extents.numpy()[requests, layer],
            capacities,
            added,
            scale,
            None if self.columns is None else self.columns.numpy(),
            prefixes,
        )
        out[torch.from_numpy(chosen)] = torch.from_numpy(result).flatten(1, 2).to(out.dtype)
