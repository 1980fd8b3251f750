"""Finds the attention layers that evict."""

import functools
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import ManagerConfig

from vllm_kvevict.cache.formats import EntryFormat
from vllm_kvevict.engine.config import is_on, server_settings
from vllm_kvevict.engine.features import OTHER_MODEL, refuse
from vllm_kvevict.engine.scheduler.block_manager import EvictingManager
from vllm_kvevict.engine.worker.adapters import Layer, adapter_for
from vllm_kvevict.engine.worker.layer_group import LayerGroup
from vllm_kvevict.engine.worker.output_metric import OutputMetric
from vllm_kvevict.engine.worker.pool_size import footprint_of


class EvictingLayers:
    """Holds what is known of a rank's evicting layers before the pool exists."""

    def __init__(
        self, config: VllmConfig, layers: dict[str, Layer], model: nn.Module, device: torch.device
    ) -> None:
        target = {name: layer for name, layer in layers.items() if not layer.is_draft_layer}
        drafter = {name: layer for name, layer in layers.items() if layer.is_draft_layer}
        if not target:
            feature = "a drafter on a pipeline stage that has no other full-attention layer"
            raise refuse(feature, "Lower --pipeline-parallel-size")
        self.footprint = footprint_of(config, layers)
        by_format = defaultdict[EntryFormat, dict[str, Layer]](dict)
        for name, layer in target.items():
            by_format[adapter_for(layer).entry][name] = layer
        metric = functools.partial(OutputMetric, model, device)
        self.targets = [LayerGroup(alike, device, metric) for alike in by_format.values()]
        """One for each cache format. Each has a budget of its own."""
        self.target = self.targets[0]
        no_metric = functools.partial(OutputMetric, None, device)
        self.drafter = LayerGroup(drafter, device, no_metric) if drafter else None
        self.groups = [*self.targets, self.drafter] if self.drafter else self.targets
        self._has_stages = config.parallel_config.pipeline_parallel_size > 1
        self.sharing = [
            layer
            for layer in _attention_layers(config).values()
            if layer.kv_sharing_target_layer_name in target
        ]
        """Those that have no cache of their own, and read what one of the target's kept."""
        if self.sharing or len(self.targets) > 1:
            where = "in layers that share a cache, or differ in its format"
            if server_settings(config).uneven:
                raise refuse(f"uneven counts {where}", "Add --no-kv-uneven")
            if server_settings(config).recalls:
                raise refuse(f"recall {where}", "Set --kv-host-memory 0")

    def manager_config(self, name: str) -> ManagerConfig:
        """Return a layer's config. Only layers with equal ones can share a KV cache group.

        So it covers the drafter too, but for a pipeline's target: its other stages see no drafter.
        """
        is_drafter = self.drafter and name in self.drafter.layers
        covered = self.targets if self._has_stages and not is_drafter else self.groups
        layouts = [group.query_layout for group in covered]
        return EvictingManager.config(
            slot_bytes=min(layout.slot_bytes for layout in layouts),
            slots_per_query=max(layout.slots_per_query for layout in layouts),
            head_size=self.target.entry.head_size,
        )

    def __contains__(self, name: str) -> bool:
        return any(name in group.layers for group in self.groups)


def _attention_layers(config: VllmConfig) -> dict[str, Layer]:
    """Return them without a model's own subclasses of MLA, which may bypass the hook.

    The worker then refuses those layers' caches.
    """
    latent = get_layers_from_vllm_config(config, MLAAttention)
    known = {name: layer for name, layer in latent.items() if type(layer) is MLAAttention}
    return {**get_layers_from_vllm_config(config, Attention), **known}


def find_evicting_layers(config: VllmConfig) -> dict[str, Layer]:
    """Return this rank's full-attention layers that own a cache, in order, a drafter's included.

    A window that never slides counts as full.
    """
    found = {}
    for name, layer in _attention_layers(config).items():
        cache = None if layer.kv_sharing_target_layer_name else layer.get_kv_cache_config(config)
        if cache is None:
            continue
        if cache.manager_cls is FullAttentionManager or (
            cache.manager_cls is SlidingWindowManager
            and (layer.sliding_window or 0) >= config.model_config.max_model_len
        ):
            found[name] = layer
        elif config.scheduler_config.disable_hybrid_kv_cache_manager:
            remedy = "Add --no-disable-hybrid-kv-cache-manager"
            raise refuse("local-attention layers in the full-attention blocks", remedy)
    for drafting in (False, True):
        adapters = [adapter_for(each) for each in found.values() if each.is_draft_layer == drafting]
        if len({(adapter.shape, adapter.logits_soft_cap) for adapter in adapters}) > 1:
            raise refuse("full-attention layers of different shapes or soft caps", OTHER_MODEL)
        if drafting and len({adapter.entry for adapter in adapters}) > 1:
            remedy = "Name none of them in --kv-cache-dtype-skip-layers"
            raise refuse("a drafter's layers with different KV cache types", remedy)
    return found


def keep_every_query(
    get_kv_reader: Callable[..., Attention | None], config: VllmConfig, *args: object
) -> Attention | None:
    """Stop Gemma 4's fast prefill from skipping the queries of the last layer that has a cache."""
    return None if is_on(config) else get_kv_reader(config, *args)
