"""What a policy sees of the cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vllm_kvevict.kernels.paged import PagedCache


@dataclass
class Entries:
    """The cached entries of some requests and layers, oldest first.

    Shapes begin with `[requests, layers, kv_heads]`, written `...` below. Keys and values are
    read from the pool only if they are asked for.
    """

    positions: Tensor
    """`[..., tokens]`. Under an uneven policy, shorter heads begin with -1."""
    queries: Tensor
    """`[..., group, queries, head_size]`: those of the newest entries, rotated and scaled."""
    memory: Tensor | None
    """`[..., tokens]`: what `accumulate` last returned, and 0 for entries added since."""
    seeds: Tensor
    """`[requests]`"""
    capacity: int
    pool: int
    max_position: int
    """No position is larger. Known on the host, so it can size a tensor without a sync."""
    padded: bool
    """Whether `positions` may hold -1."""
    output_metric: Tensor
    """`[layers, kv_heads, group, head_size, head_size]`: `W.T @ W` of the output projection."""
    sum_over_ranks: Callable[[Tensor], Tensor]
    """Adds a tensor up over the tensor-parallel ranks, which each hold some of the heads."""
    cache: PagedCache
    rows: Tensor
    """`[..., tokens]`: where each entry lies in `cache`."""

    @cached_property
    def keys(self) -> Tensor:
        """`[..., tokens, head_size]`, already rotated."""
        return self.cache.keys(self.rows).float()

    @cached_property
    def values(self) -> Tensor:
        """`[..., tokens, head_size]`"""
        return self.cache.values(self.rows).float()

    @property
    def num_queries(self) -> int:
        return self.queries.shape[-2]

    def attention(self) -> Iterator[tuple[int, Tensor]]:
        """Exact causal attention, a few queries at a time so that memory stays bounded.

        Yields the index of a tile's first query and its weights `[..., group, tile, tokens]`.
        """
        group, count = self.queries.shape[-3:-1]
        tile = max(self.cache.tile_size // (self.rows.numel() * group), 1)
        newest = torch.arange(count, device=self.rows.device)
        for first in range(0, count, tile):
            queries = self.queries[..., first : first + tile, :]
            logits = (queries.flatten(-3, -2) @ self.keys.mT).unflatten(-2, (group, -1))
            logits[..., -count:].masked_fill_(newest > newest[first:][:tile, None], -torch.inf)
            if self.padded:
                logits.masked_fill_(self.positions[..., None, None, :] < 0, -torch.inf)
            yield first, logits.softmax(-1)

    def attention_sum(self) -> Tensor:
        """`[..., tokens]`: attention summed over the queries and averaged over the group."""
        total = torch.zeros(self.rows.shape, device=self.rows.device)
        for _, weights in self.attention():
            total += weights.flatten(-3, -2).sum(-2)
        return total / self.queries.shape[-3]
