"""Implements `EntryOps` on a CPU, straight from the pool's pages and within the CPU's cache."""

import numba
import numpy as np
import torch
from torch import Tensor

from vllm_kvevict.cache.attention_params import AttentionParams
from vllm_kvevict.kernels.numba.keys import key_ranges, latest_similar
from vllm_kvevict.kernels.numba.support import Array, array, helper, kernel
from vllm_kvevict.kernels.numba.votes import add_votes, copy_rows, metric_panels, project
from vllm_kvevict.kernels.torch.ops import TorchOps

MANY_QUERIES = 256
PARTS = 4
"""So many are scored in parts, or one layer's few heads would leave threads idle."""


@helper
def _num_padding(rows: Array) -> int:
    """Count the padding, which comes first and has negative rows."""
    first = 0
    while first < len(rows) and rows[first] < 0:
        first += 1
    return first


@kernel
def _attention(
    data: Array, rows: Array, queries: Array, num_visible: Array, total: Array, largest: Array
) -> None:
    """Run `add_votes` for each head and part.

    `total` and `largest` are `[parts, heads, tokens]`, and the others begin with `[heads]`. Each
    part has a stretch of the queries that is an equal share of a prompt's work.
    """
    parts, heads, _ = total.shape
    for each in numba.prange(parts * heads):
        part = np.int64(each) % parts
        head = np.int64(each) // parts
        first = _num_padding(rows[head])
        count = num_visible.shape[1]
        low = int(count * (part / parts) ** 0.5)
        high = int(count * ((part + 1) / parts) ** 0.5)
        ends = np.empty(high - low, np.int64)
        for q in range(low, high):
            ends[q - low] = max(num_visible[head, q] - first, 0)
        own = queries[head, low:high]
        sums = total[part, head, first:]
        peaks = largest[part, head, first:]
        add_votes(data, rows[head, first:], own.shape[2], own, 1.0, ends, sums, peaks)


@kernel
def _value_norms(data: Array, rows: Array, metrics: Array, out: Array) -> None:
    """Run `project` for each head. `metrics` repeat for each request."""
    for head in numba.prange(len(rows)):
        first = _num_padding(rows[head])
        metric = metrics[np.int64(head) % len(metrics)]
        project(data, rows[head, first:], metric, out[head, first:])


@kernel
def _channels(data: Array, rows: Array, first: int, out: Array) -> None:
    size = out.shape[2]
    for head in numba.prange(len(rows)):
        copy_rows(data, rows[head], 0, first, size, out[head])


def _by_head(tensor: Tensor, num_inner_dims: int = 1) -> Array:
    return tensor.flatten(0, -1 - num_inner_dims).contiguous().numpy()


def _rows_by_head(rows: Tensor, padding: Tensor | None) -> Array:
    return _by_head(rows if padding is None else rows.masked_fill(padding, -1))


def _num_parts(queries: Tensor) -> int:
    return PARTS if queries.shape[-2] >= MANY_QUERIES else 1


class NumbaOps(TorchOps):
    """Ignores `params`, as the CPU platform runs only plain attention on float entries."""

    def keys(self, rows: Tensor) -> Tensor:
        return self._floats(rows, 0)

    def values(self, rows: Tensor) -> Tensor:
        return self._floats(rows, self.cache.head_size)

    def _floats(self, rows: Tensor, first: int) -> Tensor:
        out = torch.empty(*rows.shape, self.cache.head_size)
        _channels(array(self.cache.data), _by_head(rows[None]), first, _by_head(out[None], 2))
        return out

    def attention_sum(
        self, queries: Tensor, rows: Tensor, padding: Tensor | None, params: AttentionParams
    ) -> Tensor:
        causal = torch.arange(1 - queries.shape[-2], 1) + rows.shape[-1]
        no_largest = torch.zeros(_num_parts(queries), rows.shape[:-1].numel(), 0)
        return self._attend(queries, rows, padding, causal.expand(*rows.shape[:-1], -1), no_largest)

    def attention_votes(
        self,
        queries: Tensor,
        rows: Tensor,
        padding: Tensor | None,
        params: AttentionParams,
        num_visible: Tensor,
    ) -> tuple[Tensor, Tensor]:
        largest = torch.zeros(_num_parts(queries), rows.shape[:-1].numel(), rows.shape[-1])
        total = self._attend(queries, rows, padding, num_visible, largest)
        return total, largest.amax(0).view(rows.shape)

    def _attend(
        self,
        queries: Tensor,
        rows: Tensor,
        padding: Tensor | None,
        num_visible: Tensor,
        largest: Tensor,
    ) -> Tensor:
        """Return the summed attention, and fill in `largest` `[parts, heads, tokens]`."""
        total = torch.zeros(*largest.shape[:2], rows.shape[-1])
        _attention(
            array(self.cache.data),
            _rows_by_head(rows, padding),
            _by_head(queries.transpose(-2, -3), 3),
            _by_head(num_visible),
            total.numpy(),
            largest.numpy(),
        )
        return total.sum(0).view(rows.shape)

    def value_norms(self, rows: Tensor, padding: Tensor | None, metric: Tensor) -> Tensor:
        out = torch.zeros(rows.shape)
        by_head = _rows_by_head(rows, padding)
        _value_norms(array(self.cache.data), by_head, metric_panels(metric), _by_head(out))
        return out

    def key_ranges(self, keys: Tensor, sets: Tensor, num_sets: int) -> tuple[Tensor, Tensor]:
        high, low = torch.zeros(2, *keys.shape[:-2], num_sets, keys.shape[-1])
        key_ranges(_by_head(keys, 2), _by_head(sets), _by_head(high, 2), _by_head(low, 2))
        return high, low

    def latest_similar(self, keys: Tensor, oldest: int, threshold: float) -> tuple[Tensor, Tensor]:
        latest = torch.zeros(keys.shape[:-1], dtype=torch.int64)
        products = torch.empty(keys.shape[:-1])
        latest_similar(_by_head(keys, 2), oldest, threshold, _by_head(latest), _by_head(products))
        return latest, products
