"""Wraps each evicting layer's attention: the only code of ours inside the forward pass."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_kvevict.cache.query_buffer import RecordsQueries
from vllm_kvevict.engine.worker.adapters import AttentionAdapter, Forward, Layer
from vllm_kvevict.engine.worker.addressing import Addressing
from vllm_kvevict.engine.worker.eviction_runner import EvictionRunner
from vllm_kvevict.engine.worker.triangle import Triangle

if TYPE_CHECKING:
    from vllm.v1.worker.utils import AttentionGroup

AttentionObserver = Callable[[int, Tensor, Tensor, Tensor, Tensor], None]
"""Sees a layer's index, queries, keys, values and output, unless a graph is replayed."""


class AttentionHook:
    """Records queries, and computes the attention of requests with uneven counts or sketches."""

    def __init__(
        self,
        adapters: Sequence[AttentionAdapter],
        groups: Sequence["AttentionGroup"],
        runner: EvictionRunner,
        addressing: Addressing,
        has_graphs: bool,
        triangle: Triangle | None = None,
    ) -> None:
        """Hook the layers. `groups` has each one's attention group."""
        self.recorder = runner.recorder
        self.kernels = runner.pipeline.kernels
        self.addressing = addressing
        self.has_graphs = has_graphs
        self.triangle = triangle
        self.observers: list[AttentionObserver] = []
        self._impls = [adapter.layer.impl for adapter in adapters]
        self._hooks = [
            adapter.hook(self.forward_for(index, adapter, group))
            for index, (adapter, group) in enumerate(zip(adapters, groups, strict=True))
        ]
        self._enabled = True
        queries = self.recorder.queries
        for index, impl in enumerate(self._impls):
            if isinstance(impl, RecordsQueries) and queries.flat.dtype == torch.float32:
                impl.record_into(queries, index)

    def is_capturing(self) -> bool:
        """Say whether a graph is being captured. It must hold whatever a later step may need."""
        return self.has_graphs and torch.cuda.is_current_stream_capturing()

    def forward_for(self, index: int, adapter: AttentionAdapter, group: object) -> Forward:
        recorder = self.recorder
        addressing = self.addressing
        dtype = recorder.queries.flat.dtype
        impl = adapter.layer.impl
        is_deep = self.triangle and adapter.layer_index >= self.triangle.first_layer
        sparse_metadata = self.triangle.metadata if self.triangle and is_deep else {}

        def forward(
            attend: Forward,
            layer: Layer,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            kv_cache: Tensor,
            attn_metadata: object,
            output: Tensor,
            **kwargs: object,
        ) -> Tensor:
            capturing = self.is_capturing()
            records = capturing or (recorder.recording and not _records_queries(impl))
            own = addressing.attention if capturing or addressing.any_own else None
            needs_query = records or own or self.observers
            # A backend may take its queries in fp8.
            plain_query = query.to(dtype) if needs_query else query
            if records:
                self.kernels.record(index, plain_query)
            result = output
            if sparse_metadata:
                attn_metadata = sparse_metadata[group]
            if capturing or not addressing.all_own:
                result = attend(layer, query, key, value, kv_cache, attn_metadata, output, **kwargs)
            if attn_metadata is None:  # a dummy run
                return result
            if own:
                table = addressing.lengths.block_tables[group]
                own.attend(index, table, plain_query, adapter.scale, output)
            for observe in self.observers:
                observe(index, plain_query, key, value, output)
            return result

        return forward

    def enable_if_needed(self) -> None:
        """Take the hook out for a step that needs nothing of it. That spares two calls a layer."""
        needed = bool(
            self.has_graphs
            or self.addressing.any_own
            or self.observers
            or (self.triangle and self.triangle.sparse)
            or (self.recorder.recording and not all(map(_records_queries, self._impls)))
        )
        if needed != self._enabled:
            self._enabled = needed
            for hook in self._hooks:
                hook.enable(needed)


def _records_queries(impl: object) -> bool:
    return isinstance(impl, RecordsQueries) and impl.records_queries
