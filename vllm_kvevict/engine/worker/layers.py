"""The attention layers that evict, and what policies need to know about them."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager

from vllm_kvevict.cache.formats import EntryFormat, format_for
from vllm_kvevict.cache.paged import PagedCache, open_cache
from vllm_kvevict.cache.rules import AttentionRule
from vllm_kvevict.cache.selfcheck import accelerated
from vllm_kvevict.engine.config import OTHER_MODEL, on_cpu, refuse

logger = init_logger("vllm.kvevict")


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    head_size: int


def evicting_layers(config: VllmConfig) -> dict[str, Attention]:
    """This rank's full-attention layers, in order. A window that never slides counts as full."""
    found = {}
    for name, layer in get_layers_from_vllm_config(config, Attention).items():
        if layer.kv_sharing_target_layer_name:
            raise refuse("layers that share a KV cache", OTHER_MODEL)
        if (cache := layer.get_kv_cache_config(config)) is None:
            continue
        if cache.manager_cls is FullAttentionManager or (
            cache.manager_cls is SlidingWindowManager
            and (layer.sliding_window or 0) >= config.model_config.max_model_len
        ):
            rule_of(layer)  # which refuses what it cannot describe
            found[name] = layer
        elif config.scheduler_config.disable_hybrid_kv_cache_manager:
            remedy = "Add --no-disable-hybrid-kv-cache-manager"
            raise refuse("local-attention layers in the full-attention blocks", remedy)
    if len({(shape_of(layer), format_of(layer)) for layer in found.values()}) > 1:
        raise refuse("full-attention layers of different shapes", OTHER_MODEL)
    return found


def rule_of(layer: Attention) -> AttentionRule:
    variants = layer.impl.get_impl_variants()  # a composite backend shows neither setting itself
    for used, feature in (
        (
            any(getattr(impl, "alibi_slopes", None) is not None for impl in variants),
            "ALiBi: it reads slots as positions",
        ),
        (any(getattr(impl, "logits_soft_cap", None) for impl in variants), "soft-capped attention"),
        (layer.has_sink, "learned attention sinks"),
    ):
        if used:
            raise refuse(feature, OTHER_MODEL)
    return AttentionRule(layer.impl.scale)


def format_of(layer: Attention) -> EntryFormat:
    if layer.head_size != layer.head_size_v:
        raise refuse("keys and values of different sizes", OTHER_MODEL)
    if layer.attn_backend.forward_includes_kv_cache_update:  # so its layout cannot be learnt
        raise refuse(layer.attn_backend.get_name(), OTHER_MODEL)
    if (found := format_for(layer.head_size, layer.kv_cache_torch_dtype)) is None:
        raise refuse("a quantized KV cache", "Set --kv-cache-dtype to float16 or bfloat16")
    return found


def cache_of(layers: dict[str, Attention]) -> PagedCache:
    """Their part of the pool, on the fastest kernels that work here."""
    first, views = next(iter(layers.values())), [layer.kv_cache for layer in layers.values()]
    if not (entry := format_of(first)).compiled:
        return PagedCache(views, entry)
    write = getattr(first.impl, "do_kv_cache_update")  # noqa: B009  # only on such backends
    cache = open_cache(views, lambda k, v, slots: write(first, k, v, views[0], slots))
    # vLLM's own CPU build keeps to torch: its thread pool is not numba's.
    if type(cache) is not PagedCache or current_platform.is_cpu():
        return cache
    return accelerated(cache, views, first.num_heads // first.num_kv_heads, triton=not on_cpu())


def shape_of(layer: Attention) -> Shape:
    return Shape(layer.num_heads, layer.num_kv_heads, layer.head_size)


def output_metric(model: nn.Module, layers: dict[str, Attention], device: torch.device) -> Tensor:
    """`Entries.output_metric`. The identity for a projection that is quantized or not found."""
    weights: dict[str | None, list[Tensor | None]] = {}
    for name, module in model.named_modules():
        if match := re.search(r"layers\.(\d+)\..*\b(o|out)_proj(\.base_layer)?$", name):
            weights.setdefault(match[1], []).append(getattr(module, "weight", None))
    metrics = []
    for name, layer in layers.items():
        heads, size = layer.num_heads, layer.head_size
        index = next(iter(re.findall(r"\d+", name)), None)
        usable = [
            weight
            for weight in weights.get(index, ())
            if weight is not None
            and weight.dtype == layer.dtype
            and weight.shape[1:] == (heads * size,)
        ]
        if usable:
            per_head = usable[-1].detach().to(device).float().view(-1, heads, size).transpose(0, 1)
            metric = per_head.mT @ per_head
        else:
            logger.info_once("No plain output projection found: restkv will compare raw values.")
            metric = torch.eye(size, device=device).expand(heads, size, size)
        metrics.append(metric.unflatten(0, (layer.num_kv_heads, -1)))
    return torch.stack(metrics)
