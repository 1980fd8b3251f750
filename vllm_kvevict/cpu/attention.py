"""The attention backend: a numba kernel for single tokens, torch's fused attention for prompts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_kvevict.cache.numba_attention import paged_attention
from vllm_kvevict.cache.numba_support import array
from vllm_kvevict.cpu.platform import refuse

QUERY_TILE = 256
"""Prompt queries that share one explicit mask."""


@dataclass
class CpuAttentionMetadata:
    single_tokens: slice | np.ndarray
    """The tokens that are their request's only one in this step."""
    single_tables: np.ndarray
    single_lengths: np.ndarray
    runs: list[tuple[slice, Tensor, int]]
    """The other requests: their tokens, pages and length."""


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
        bounds, lengths = common.query_start_loc.numpy(), common.seq_lens.numpy().astype(np.int64)
        pages = -(-lengths // self.kv_cache_spec.block_size)
        tables = common.block_table_tensor[:, : pages.max()]
        single = np.flatnonzero(np.diff(bounds) == 1)
        leading = np.array_equal(bounds[single], np.arange(len(single)))
        return CpuAttentionMetadata(
            single_tokens=slice(len(single)) if leading else bounds[single],
            single_tables=tables.numpy()[single],
            single_lengths=lengths[single],
            runs=[
                (slice(bounds[i], bounds[i + 1]), tables[i, : pages[i]], int(lengths[i]))
                for i in np.flatnonzero(np.diff(bounds) > 1)
            ],
        )


@njit(cache=True)
def _store(cache: np.ndarray, keys: np.ndarray, values: np.ndarray, slots: np.ndarray) -> None:
    _, heads, page_size, width = cache.shape
    for token, slot in enumerate(slots):
        for head in range(heads if slot >= 0 else 0):
            entry = cache[slot // page_size, head, slot % page_size]
            for d in range(width // 2):
                entry[d] = keys[token, head, d]
                entry[width // 2 + d] = values[token, head, d]


class CpuAttention(AttentionImpl):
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
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.kv_cache_dtype = float(scale), sliding_window, kv_cache_dtype

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        keys, values = np.ascontiguousarray(array(key)), np.ascontiguousarray(array(value))
        _store(array(kv_cache), keys, values, slot_mapping.numpy())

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
        """`query` and `output` are `[tokens, heads, head_size]`."""
        if attn_metadata is None:  # a dummy run
            return output.zero_()
        if len(ends := attn_metadata.single_lengths):
            tokens = attn_metadata.single_tokens
            group, cache = self.num_heads // self.num_kv_heads, array(kv_cache)
            queries = np.ascontiguousarray(array(query)[tokens])
            result = paged_attention(group, self.head_size, cache.shape[2])(
                queries.reshape(len(ends), self.num_kv_heads, group, -1),
                cache.reshape(-1, cache.shape[3]),
                attn_metadata.single_tables,
                np.maximum(ends - (self.window or ends), 0),
                ends,
                self.scale,
            ).reshape(queries.shape)
            array(output)[tokens] = array(torch.from_numpy(result).to(output.dtype))
        for tokens, pages, length in attn_metadata.runs:
            self._attend_run(query[tokens], kv_cache, pages, length, output[tokens])
        return output

    def _attend_run(
        self, query: Tensor, kv_cache: Tensor, pages: Tensor, length: int, output: Tensor
    ) -> None:
        window, before = self.window or length, length - len(query)
        skipped = max(before - window + 1, 0) // kv_cache.shape[2]
        offset = skipped * kv_cache.shape[2]
        entries = kv_cache.index_select(0, pages[skipped:]).transpose(0, 1).flatten(1, 2)[None]
        causal = before == 0 and window >= length
        tile = len(query) if causal else QUERY_TILE
        for first in range(before, length, tile):
            last, oldest = min(first + tile, length), max(first - window + 1, 0)
            mask = None
            if not causal:
                distance = torch.arange(first, last)[:, None] - torch.arange(oldest, last)
                mask = (distance >= 0) & (distance < window)
            keys, values = entries[:, :, oldest - offset : last - offset].chunk(2, -1)
            tokens = slice(first - before, last - before)
            output[tokens] = F.scaled_dot_product_attention(
                query[tokens].transpose(0, 1)[None],
                keys,
                values,
                mask,
                is_causal=causal,
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)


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
