"""Reads the plugin's settings from vLLM's configuration, with the engine's defaults."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.platform_utils import is_uva_available

from vllm_kvevict import policies
from vllm_kvevict.cache.sketches import TILE
from vllm_kvevict.planning.inputs import DEFAULT_INTERVAL, Limits
from vllm_kvevict.planning.parsers import MAX_TOKENS
from vllm_kvevict.planning.plan import SlotSizes
from vllm_kvevict.planning.settings import ServerSettings, read_server

KEY = "kvevict"
POOL_TOKENS = "kvevict_pool_tokens"
"""The most entries that a lone request can hold."""
SLOT_BYTES = "kvevict_slot_bytes"
SLOTS_PER_QUERY = "kvevict_slots_per_query"
HEAD_SIZE = "kvevict_head_size"
HOST_TOKENS = "kvevict_host_tokens"
"""The engine core adds these to the cache configuration, which vLLM sends to the front end."""
NIXL = ("NixlConnector", "NixlPullConnector")
"""Two names of one class."""
SPECULATIVE_INTERVAL = 128
"""The least default, as an eviction costs a few steps without drafts."""


@dataclass(frozen=True)
class _Parsed:
    entry: object
    """It is held so that no other object gets its `id`."""
    server: ServerSettings
    names_uneven_policy: bool
    host_memory: int | None
    """It is 0 if the server has no use for any."""


_parsed: dict[int, _Parsed] = {}


def is_on(config: VllmConfig | EngineArgs) -> bool:
    return isinstance(config.additional_config, dict) and KEY in config.additional_config


def is_split(config: VllmConfig) -> bool:
    """Say whether this server may share a request with another, which reads or answers it."""
    transfer = config.kv_transfer_config
    return transfer is not None and transfer.kv_connector in NIXL


def on_cpu() -> bool:
    """Say whether this is the plugin's CPU platform, or vLLM's own CPU build."""
    return current_platform.uses_standalone_cpu_model_runner() or current_platform.is_cpu()


def _first(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _why_no_own_attention(config: VllmConfig) -> str | None:
    model = config.model_config
    cache = config.cache_config
    reasons = {
        "on vLLM's own CPU build: it shuffles its pages": current_platform.is_cpu(),
        "under MLA: our attention kernel does not read latents": model.use_mla,
        "in layers that share a cache": getattr(model.hf_text_config, "num_kv_shared_layers", 0),
        "in a TurboQuant cache": cache.cache_dtype.startswith("turboquant"),
        "in layers of several cache formats": cache.cache_dtype != "auto"
        and any(each.isdigit() for each in cache.kv_cache_dtype_skip_layers),
        "under fuse_attn_quant": config.compilation_config.pass_config.fuse_attn_quant,
    }
    return _first(reasons)


def why_only_even(config: VllmConfig) -> str | None:
    """Return what keeps this engine from uneven counts, if anything does."""
    return "under speculation" if config.speculative_config else _why_no_own_attention(config)


def why_no_sketches(config: VllmConfig) -> str | None:
    """Return what keeps this engine from `recall` whatever its settings, if anything does."""
    lacks_uva = current_platform.is_cuda_alike() and not is_uva_available()
    is_int4 = config.cache_config.cache_dtype.startswith("int4")
    reasons: dict[str, object] = {
        "in a 4-bit cache: a sketch would be nearly as large as its entry": is_int4,
        "on a device that cannot read host memory": lacks_uva,
        f"with a head size that {TILE} does not divide": config.model_config.get_head_size() % TILE,
    }
    return _why_no_own_attention(config) or _first(reasons)


def why_no_recall(config: VllmConfig, server: ServerSettings) -> str | None:
    return None if server.recalls else why_no_sketches(config) or "without --kv-host-memory"


def _parse_once(entry: object) -> _Parsed:
    """Parse a `kvevict` entry. To change the settings, replace the entry with another."""
    if id(entry) not in _parsed:
        server = read_server(entry)
        names = {each.policy for each in (server.defaults, *(server.presets or {}).values())}
        uneven = any(name in names and each.uneven for name, each in policies.registry().items())
        host_memory = server.host_memory if server.uses_recall else server.host_memory or 0
        _parsed[id(entry)] = _Parsed(entry, server, uneven, host_memory)
    return _parsed[id(entry)]


def server_settings(config: VllmConfig) -> ServerSettings:
    """Return the operator's settings, with the defaults that depend on the device filled in."""
    assert isinstance(config.additional_config, dict)
    parsed = _parse_once(config.additional_config[KEY])
    uneven = parsed.server.uneven
    if uneven is None:
        uneven = parsed.names_uneven_policy or not why_only_even(config)
    max_window = parsed.server.max_window or (64 if on_cpu() else 32)
    host_memory = 0 if why_no_sketches(config) else parsed.host_memory
    return replace(parsed.server, uneven=uneven, max_window=max_window, host_memory=host_memory)


def replace_presets(
    config: VllmConfig, tables: object, check: Callable[[VllmConfig], None]
) -> None:
    """Change this process's presets, unless `check` then raises. The engine's abilities stay."""
    assert isinstance(config.additional_config, dict)
    entry = config.additional_config[KEY]
    before = _parse_once(entry)
    _parsed[id(entry)] = replace(before, server=read_server(entry | {"presets": tables}))
    try:
        check(config)
    except Exception:
        _parsed[id(entry)] = before
        raise


def max_unverified_tokens(config: VllmConfig) -> int:
    """Return how far a step with drafts may write beyond the last verified position."""
    if not config.num_speculative_tokens:
        return 0
    return (config.max_concurrent_batches + 1) * config.num_speculative_tokens + 1


def slot_sizes(config: VllmConfig) -> SlotSizes:
    cache = config.cache_config
    return SlotSizes(
        block_size=cache.effective_attention_block_size or 1,
        slot_bytes=getattr(cache, SLOT_BYTES, SlotSizes.slot_bytes),
        slots_per_query=getattr(cache, SLOTS_PER_QUERY, SlotSizes.slots_per_query),
        head_size=getattr(cache, HEAD_SIZE, SlotSizes.head_size),
        num_spare_queries=max_unverified_tokens(config),
    )


def limits(config: VllmConfig, server: ServerSettings) -> Limits:
    return Limits(
        pool_tokens=getattr(config.cache_config, POOL_TOKENS, MAX_TOKENS),
        sizes=slot_sizes(config),
        max_window=server.max_window or 0,
        uneven=bool(server.uneven),
        pipeline_parallel=config.parallel_config.pipeline_parallel_size > 1,
        use_mla=config.model_config.use_mla,
        default_interval=SPECULATIVE_INTERVAL if config.speculative_config else DEFAULT_INTERVAL,
        host_tokens=getattr(config.cache_config, HOST_TOKENS, MAX_TOKENS),
        why_no_recall=why_no_recall(config, server),
        has_head_scores=bool(server.head_scores),
        score_bytes=4 if on_cpu() or config.model_config.dtype == torch.float32 else 2,
    )


def without_settings(
    compile_factors: Callable[..., dict[str, Any]], *args: object, **kwargs: object
) -> dict[str, Any]:
    """Keep our settings out of the key of vLLM's compile cache. None of them changes a graph."""
    factors = compile_factors(*args, **kwargs)
    additional = factors.get("additional")
    if isinstance(additional, dict) and KEY in additional:
        factors["additional"] = additional | {KEY: {}}
    return factors
