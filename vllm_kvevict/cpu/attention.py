"""Implements the attention backend: one numba kernel for single tokens, and one for prompts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_kvevict.cache.query_buffer import RecordsQueries
from vllm_kvevict.cpu import prompt_attention
from vllm_kvevict.cpu.platform import refuse
from vllm_kvevict.kernels.numba.attention import listed_attention, paged_entries
from vllm_kvevict.kernels.numba.record import QueryTarget, record
from vllm_kvevict.kernels.numba.support import Array, array, cached_njit, write

_NONE = np.empty((0, 0, 0), np.float32)


@dataclass
class CpuAttentionMetadata:
    single_tokens: slice | np.ndarray
    """The tokens that are their request's only one in this step."""
    single_tables: np.ndarray
    single_lengths: np.ndarray
    prompts: list[tuple[slice, Tensor, int]]
    """The other requests: their tokens, pages and length."""

    def __post_init__(self) -> None:
        self._entries: dict[int | None, tuple[np.ndarray, np.ndarray]] = {}

    def entries(self, window: int | None, cache: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """List what the single tokens attend to. The layers of a step share the list."""
        if window not in self._entries:
            ends = self.single_lengths
            starts = np.maximum(ends - (window or ends), 0)
            self._entries[window] = paged_entries(
                self.single_tables, starts, ends, *cache.shape[1:]
            )
        return self._entries[window]


class CpuMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CpuAttentionMetadata:
        common = common_attn_metadata
        bounds = common.query_start_loc.numpy()
        lengths = common.seq_lens.numpy().astype(np.int64)
        pages = -(-lengths // self.kv_cache_spec.block_size)
        tables = common.block_table_tensor[:, : pages.max()]
        single = np.flatnonzero(np.diff(bounds) == 1)
        leading = np.array_equal(bounds[single], np.arange(len(single)))
        return CpuAttentionMetadata(
            single_tokens=slice(len(single)) if leading else bounds[single],
            single_tables=tables.numpy()[single],
            single_lengths=lengths[single],
            prompts=[
                (slice(bounds[i], bounds[i + 1]), tables[i, : pages[i]], int(lengths[i]))
                for i in np.flatnonzero(np.diff(bounds) > 1)
            ],
        )


@cached_njit()
def _store(
    cache: Array,
    keys: Array,
    values: Array,
    slots: Array,
    queries: Array,
    query_target: QueryTarget,
) -> None:
    """Write a step's entries to the cache, and copy the queries that have a destination."""
    record(queries, query_target)
    _, heads, page_size, width = cache.shape
    for token, slot in enumerate(slots):
        for head in range(heads if slot >= 0 else 0):
            entry = cache[slot // page_size, head, slot % page_size]
            for d in range(width // 2):
                entry[d] = keys[token, head, d]
                entry[width // 2 + d] = values[token, head, d]


class CpuAttention(AttentionImpl, RecordsQueries):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        for used, feature in (
            (alibi_slopes is not None, "ALiBi"),
            (logits_soft_cap, "soft-capped attention"),
            (sinks is not None, "attention sinks"),
            (attn_type != "decoder", f"{attn_type} attention"),
        ):
            if used:
                raise refuse(feature, "Use a GPU or vLLM's own CPU build")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self._cache: tuple[Tensor, np.ndarray] | None = None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        keys = np.ascontiguousarray(array(key))
        values = np.ascontiguousarray(array(value))
        self.store(keys, values, kv_cache, slot_mapping.numpy())

    def store(
        self, keys: Array, values: Array, cache: Tensor, slots: Array, queries: Array = _NONE
    ) -> None:
        _store(
            self._array(cache),
            keys,
            values,
            slots,
            queries,
            self.query_target,
        )

    def warm_up(self, kv_cache: Tensor) -> None:
        """Compile the kernel for prompts, which a dummy run does not reach."""
        query = kv_cache.new_zeros(2, self.num_heads, self.head_size)
        none = np.empty(0, np.int64)
        prompts = [(slice(2), torch.zeros(1, dtype=torch.int32), 2)]
        metadata = CpuAttentionMetadata(none, none, none, prompts)
        CpuAttention.forward(self, None, query, query, query, kv_cache, metadata, query.clone())

    def _array(self, kv_cache: Tensor) -> np.ndarray:
        if self._cache is None or self._cache[0] is not kv_cache:
            self._cache = kv_cache, array(kv_cache)
        return self._cache[1]

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CpuAttentionMetadata | None,
        output: Tensor,
        *unused: Any,
        **_: Any,
    ) -> Tensor:
        """Attend. `query` and `output` are `[tokens, heads, head_size]`."""
        if attn_metadata is None:  # a dummy run
            return output.zero_()
        queries = array(query)
        cache = self._array(kv_cache)
        shape = (-1, self.num_kv_heads, self.num_heads // self.num_kv_heads, self.head_size)
        if len(attn_metadata.single_lengths):
            tokens = attn_metadata.single_tokens
            entries = attn_metadata.entries(self.window, cache)
            own = np.ascontiguousarray(queries[tokens]).reshape(shape)
            attend = listed_attention(*shape[2:])
            write(output, tokens, attend(own, cache.reshape(-1), *entries, self.scale))
        for tokens, pages, length in attn_metadata.prompts:
            own = np.ascontiguousarray(queries[tokens]).reshape(shape)
            result = np.empty(own.shape, np.float32)
            window = self.window or length
            prompt_attention.attend(own, cache, pages.numpy(), length, window, self.scale, result)
            write(output, tokens, result)
        return output


class CpuAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[CpuAttention]:
        return CpuAttention

    @staticmethod
    def get_builder_cls() -> type[CpuMetadataBuilder]:
        return CpuMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(*args: Any, **kwargs: Any) -> list[int | MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 16  # larger blocks round small capacities up by more

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
