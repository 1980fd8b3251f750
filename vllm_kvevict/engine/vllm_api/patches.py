"""Lists all that the plugin changes in vLLM, and all private names that it uses, by order of use.

Each row gives the parameters that it was written against: `name=` is optional, and a final `...`
admits more. A process checks its own rows when it starts, and stops at one that differs.
"""

import enum
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from vllm_kvevict.engine.vllm_api.hooks import Hook
from vllm_kvevict.version import SUPPORTED


class Stage(enum.Enum):
    PLUGIN = "any process, as vLLM loads its plugins"
    FRONT_END = "the front end, as it makes the engine's configuration"
    API_SERVER = "the front end, if it serves HTTP or runs a batch file"
    CPU_WORKER = "a worker on the plugin's CPU platform"
    WORKER = "a worker, as it loads the model"
    FAST_PREFILL = "a worker, before it loads the model under --kv-sharing-fast-prefill"
    TURBOQUANT = "a worker, before it loads the model with a TurboQuant cache"
    SIZING = "the engine core, as it sizes the pool"
    SCHEDULER = "the engine core, as it makes the scheduler"
    CONNECTOR = "the scheduler, if it has a KV connector"
    OFFLOADING = "the scheduler, if the cache is offloaded"
    NIXL = "the scheduler, if prefill and decode are split"


class How(enum.Enum):
    WRAP = "`by` is called in its place, and gets the original first"
    ADD = "`by` becomes a new attribute"
    WRAP_ONE = "`by` wraps it on single objects, with `wrap_one`"
    OVERRIDE = "the subclass `by` overrides it"
    REPLACE = "`by` puts something of its own there"
    CALL = "`by` calls it, although it is private"
    ACCESS = "`by` reads or writes this attribute of each instance, although it is not for plugins"


@dataclass(frozen=True)
class Patch:
    stage: Stage
    how: How
    target: str
    """Within `vllm`."""
    parameters: str | None
    by: str
    """Within `vllm_kvevict`."""

    @property
    def name(self) -> str:
        return self.target.partition(":")[2]

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def owner(self) -> object:
        module = self.target.partition(":")[0]
        return pkgutil.resolve_name(f"vllm.{module}:{self.name.rpartition('.')[0]}")


def _rows(stage: Stage, how: How, by: str, owner: str, **methods: str | None) -> list[Patch]:
    return [Patch(stage, how, owner + name, found, by) for name, found in methods.items()]


# fmt: off
PATCHES = (
    *_rows(Stage.PLUGIN, How.WRAP, "engine.frontend.switch:create_engine_config",
        "engine.arg_utils:EngineArgs.", create_engine_config="usage_context= headless="),
    *_rows(Stage.PLUGIN, How.WRAP, "engine.frontend.switch:add_middleware",
        "engine.arg_utils:AsyncEngineArgs.", from_cli_args="args"),

    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.admission:learn_pool_size",
        "v1.engine.core_client:MPClient.", _apply_ready_response="payload"),
    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.prompts:remember_chat",
        "renderers:BaseRenderer.",
        render_chat="conversations chat_params tok_params= prompt_extras= skip_mm_cache="),
    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.prompts:locate_in_chats",
        "renderers:BaseRenderer.",
        render_chat_async="conversations chat_params tok_params= prompt_extras= skip_mm_cache="),
    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.prompts:locate_in_completions",
        "renderers:BaseRenderer.",
        render_cmpl_async="prompts tok_params= prompt_extras= skip_mm_cache="),
    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.admission:refuse_before_stream",
        "v1.engine.async_llm:AsyncLLM.",
        generate="prompt sampling_params request_id prompt_text= lora_request= "
        "tokenization_kwargs= trace_headers= priority= data_parallel_rank= session_id= kv_hints= "
        "reasoning_ended= reasoning_parser_kwargs="),
    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.admission:plan_input",
        "v1.engine.input_processor:InputProcessor.",
        process_inputs="request_id prompt params supported_tasks arrival_time= lora_request= "
        "tokenization_kwargs= trace_headers= priority= data_parallel_rank= resumable= session_id= "
        "kv_hints="),
    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.outputs:start_counting",
        "v1.engine.output_processor:OutputProcessor.",
        add_request="request prompt parent_req= request_index= queue="),
    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.outputs:note_engine",
        "v1.engine.core_client:DPLBAsyncMPClient.", get_core_engine_for_request="request"),
    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.outputs:count_output",
        "v1.engine.output_processor:RequestState.",
        make_request_output="new_token_ids pooling_output finish_reason stop_reason "
        "kv_transfer_params= ec_transfer_params= error="),
    *_rows(Stage.FRONT_END, How.REPLACE, "engine.frontend.outputs:_LogprobTap",
        "v1.engine.logprobs:LogprobsProcessor.",
        update_from_output="output packed_logprobs= output_idx="),
    *_rows(Stage.FRONT_END, How.ADD, "engine.frontend.outputs:NO_USAGE",
        "outputs:RequestOutput.", kv_eviction=None),
    *_rows(Stage.FRONT_END, How.WRAP, "engine.frontend.outputs:keep_usage",
        "outputs:RequestOutput.", add="next_output aggregate"),
    *_rows(Stage.FRONT_END, How.CALL, "engine.frontend.occupancy:snapshots",
        "v1.engine.core_client:AsyncMPClient.", _call_utility_async="method *args engine"),

    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:generate",
        "entrypoints.openai.completion.serving:OpenAIServingCompletion.",
        create_completion="request raw_request="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:generate",
        "entrypoints.openai.chat_completion.serving:OpenAIServingChat.",
        create_chat_completion="request raw_request="),  # also Anthropic's and Cohere's routes
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:generate",
        "entrypoints.openai.chat_completion.batch_serving:OpenAIServingChatBatch.",
        create_batch_chat_completion="request raw_request="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:generate",
        "entrypoints.scale_out.token_in_token_out.serving:ServingTokens.",
        serve_tokens="request raw_request="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:generate",
        "entrypoints.generate.generative_scoring.serving:ServingGenerativeScoring.",
        create_generative_scoring="request raw_request="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:generate",
        "entrypoints.openai.decisions.serving:OpenAIServingDecisions.",
        create_decisions="request raw_request="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:generate",
        "entrypoints.generate.structured_decisions.serving:ServingStructuredDecisions.",
        create_decision="request raw_request="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.prompts:locate_in_reused_tokens",
        "renderers.online_renderer:OnlineRenderer.",
        preprocess_chat="request messages tool_dicts= parser= skip_mm_cache= tok_params="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.prompts:locate_in_harmony",
        "renderers.online_renderer:OnlineRenderer.",
        render_chat="request skip_mm_cache= tok_params=",
        render_responses="request previous_messages= previous_response_outputs= tool_server= "
        "skip_mm_cache="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:render",
        "entrypoints.scale_out.render.serving:ServingRender.",
        render_completion_request="request raw_request=",
        render_chat_request="request raw_request= engine_chat_template_kwargs=",
        render_responses_request="request"),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:generate",
        "entrypoints.openai.responses.serving:OpenAIServingResponses.",
        create_responses="request raw_request="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.handlers:finish_response",
        "entrypoints.openai.responses.serving:OpenAIServingResponses.",
        responses_full_generator="request sampling_params result_generator context model_name "
        "tokenizer request_metadata created_time="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.admission:refuse_before_response",
        "entrypoints.openai.responses.serving:OpenAIServingResponses.",
        _generate_with_builtin_tools="request_id engine_input sampling_params context tok_params= "
        "lora_request= priority= trace_headers= session_id= data_parallel_rank= "
        "reasoning_parser_kwargs= reasoning_ended= max_tool_calls="),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.models:check_model",
        "entrypoints.serve.engine.serving:BaseServing.", _check_model="request"),
    *_rows(Stage.API_SERVER, How.WRAP, "engine.frontend.models:list_presets",
        "entrypoints.openai.models.serving:OpenAIServingModels.", show_available_models=""),

    *_rows(Stage.CPU_WORKER, How.OVERRIDE, "cpu.worker:CpuWorker", "v1.worker.gpu_worker:Worker.",
        init_device="",
        _maybe_get_memory_pool_context="tag",
        determine_available_memory="",
        initialize_from_config="kv_cache_config",
        compile_or_warm_up_model=""),
    *_rows(Stage.CPU_WORKER, How.REPLACE, "cpu.batch_ops:OPS", "_cpu_ops:",
        gather_block_table_cpu="block_table output idx_mapping num_blocks num_reqs_padded",
        compute_slot_mapping_cpu="block_table slot_mapping idx_mapping query_start_loc positions "
        "block_size mapping_enabled pad_slot_id",
        prepare_prefill_inputs_cpu="input_ids next_prefill_tokens idx_mapping query_start_loc "
        "all_token_ids prefill_len num_computed_tokens",
        prepare_pos_seq_lens_cpu="idx_mapping query_start_loc num_computed_tokens pos seq_lens",
        combine_sampled_and_draft_tokens_cpu="input_ids idx_mapping last_sampled_tokens "
        "query_start_loc seq_lens prefill_len draft_tokens cu_num_logits num_logits "
        "num_new_sampled_tokens",
        post_update_cpu="idx_mapping num_computed_tokens last_sampled_tokens output_bin_counts "
        "sampled_tokens num_sampled num_rejected query_start_loc all_token_ids total_len",
        get_prompt_logprobs_token_ids_cpu="num_tokens query_start_loc idx_mapping "
        "num_computed_tokens all_token_ids"),
    *_rows(Stage.CPU_WORKER, How.REPLACE, "cpu.sampling_ops:OPS", "_cpu_ops:",
        gumbel_sample_cpu="logits expanded_idx_mapping temperature seeds positions "
        "apply_temperature is_drafting use_fp64",
        apply_logit_bias_cpu="logits expanded_idx_mapping positions num_allowed_token_ids "
        "allowed_token_ids num_logit_bias logit_bias_token_ids logit_bias min_lens "
        "num_stop_token_ids restore_when_all_masked stop_token_ids check_all_masked_rows"),
    *_rows(Stage.CPU_WORKER, How.REPLACE, "cpu.worker:CpuWorker",
        "v1.sample.ops.topk_topp_sampler:", HAS_TRITON=None),
    *_rows(Stage.CPU_WORKER, How.REPLACE, "cpu.linear:pack_weights",
        "model_executor.layers.linear:UnquantizedLinearMethod.", apply="layer x bias="),
    *_rows(Stage.CPU_WORKER, How.REPLACE, "cpu.linear:pack_weights",
        "model_executor.layers.vocab_parallel_embedding:UnquantizedEmbeddingMethod.",
        apply="layer x bias="),
    *_rows(Stage.CPU_WORKER, How.REPLACE, "cpu.elementwise:fuse_layers",
        "model_executor.layers.layernorm:RMSNorm.", forward_native="x residual="),
    *_rows(Stage.CPU_WORKER, How.CALL, "cpu.decoder:fuse_decoders",
        "model_executor.layers.attention.attention:", get_attention_context="layer_name"),
    *_rows(Stage.CPU_WORKER, How.REPLACE, "cpu.elementwise:fuse_layers",
        "model_executor.layers.activation:SiluAndMul.", forward_native="x"),
    *_rows(Stage.CPU_WORKER, How.ACCESS, "cpu.elementwise:fuse_layers",
        "model_executor.layers.layernorm:RMSNorm.", _forward_method=None),
    *_rows(Stage.CPU_WORKER, How.CALL, "cpu.worker:CpuWorker",
        "v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.",
        _dummy_run="num_tokens ..."),

    *_rows(Stage.WORKER, How.OVERRIDE, "engine.worker.worker:EvictingWorker",
        "v1.worker.gpu_worker:Worker.",
        load_model="load_dummy_weights=",
        get_kv_cache_layer_configs="",
        determine_available_memory="",
        initialize_from_config="kv_cache_config",
        compile_or_warm_up_model="",
        extend_kv_cache="num_blocks",
        execute_model="scheduler_output",
        sample_tokens="grammar_output"),
    *_rows(Stage.WORKER, How.WRAP, "engine.config:without_settings",
        "config.vllm:VllmConfig.", compile_factors="include_version="),
    *_rows(Stage.WORKER, How.CALL, "engine.worker.worker:EvictingWorker",
        "v1.worker.gpu_worker:Worker.", _maybe_get_memory_pool_context="tag"),
    *_rows(Stage.WORKER, How.ACCESS, "engine.worker.worker:EvictingWorker",
        "v1.worker.gpu.model_runner:GPUModelRunner.", req_states=None),
    *_rows(Stage.WORKER, How.ACCESS, "engine.worker.lengths:Lengths",
        "v1.attention.backend:CommonAttentionMetadata.", _num_computed_tokens_cache=None),
    *_rows(Stage.WORKER, How.ACCESS, "engine.worker.adapters:AttentionAdapter",
        "model_executor.layers.attention.attention:Attention.",
        _q_scale=None, _k_scale=None, _v_scale=None),
    *_rows(Stage.WORKER, How.WRAP_ONE, "engine.worker.evictor:Evictor",
        "v1.worker.gpu.model_runner:GPUModelRunner.",
        prepare_inputs="scheduler_output batch_req_state batch_desc ...",
        prepare_attn="input_batch",
        on_target_weights_replaced=""),
    *_rows(Stage.WORKER, How.WRAP_ONE, "engine.worker.lengths:Lengths",
        "v1.attention.backend:AttentionMetadataBuilder.",
        build="common_prefix_len common_attn_metadata ...",
        build_for_cudagraph_capture="common_attn_metadata"),
    *_rows(Stage.WORKER, How.WRAP_ONE, "engine.worker.adapters:AttentionAdapter",
        "v1.attention.backend:AttentionImpl.",
        forward="layer query key value kv_cache attn_metadata output ..."),
    *_rows(Stage.WORKER, How.WRAP_ONE, "engine.worker.adapters:MLAAdapter",
        "model_executor.layers.attention.mla_attention:MLAAttention.",
        forward_impl="q k_c_normed k_pe kv_cache attn_metadata output ..."),
    *_rows(Stage.WORKER, How.WRAP_ONE, "engine.worker.spec_decode.draft_limiter:DraftLimiter",
        "v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.",
        _verify="logits draft_logits draft_sampled pos cu_num_logits idx_mapping idx_mapping_np "
        "expanded_idx_mapping expanded_local_pos seq_lens_upper_bound_np"),
    *_rows(Stage.WORKER, How.WRAP_ONE, "engine.worker.spec_decode.drafter:DraftEvictor",
        "v1.worker.gpu.spec_decode.autoregressive.speculator:AutoRegressiveSpeculator.",
        on_prefill_end="num_reqs"),
    *_rows(Stage.WORKER, How.WRAP_ONE, "engine.worker.spec_decode.drafter:hook_draft_addressing",
        "v1.worker.gpu.block_table:BlockTables.",
        compute_slot_mappings="idx_mapping query_start_loc positions num_tokens_padded out="),
    *_rows(Stage.WORKER, How.WRAP_ONE, "engine.worker.reference:MaskedReference",
        "v1.worker.gpu.cudagraph_utils:CudaGraphManager.", dispatch="num_reqs num_tokens ..."),

    *_rows(Stage.FAST_PREFILL, How.WRAP, "engine.worker.layers:keep_every_query",
        "model_executor.models.gemma4:",
        _get_kv_reader="vllm_config layers first_kv_shared_layer_idx"),

    *_rows(Stage.TURBOQUANT, How.WRAP, "engine.worker.turboquant:pad_rows",
        "v1.attention.backends.turboquant_attn:TurboQuantAttentionBackend.", customize_spec="spec"),
    *_rows(Stage.TURBOQUANT, How.WRAP, "engine.worker.turboquant:read_cached_entries",
        "v1.attention.backends.turboquant_attn:TurboQuantMetadataBuilder.",
        build="common_prefix_len common_attn_metadata fast_build="),

    *_rows(Stage.SIZING, How.WRAP, "engine.scheduler.sizing:still_sizing",
        "v1.core.kv_cache_planning:",
        _fit_and_check_kv_cache_memory="builder vllm_config groups_per_stage available_memory "
        "after_warmup="),
    *_rows(Stage.SIZING, How.WRAP, "engine.scheduler.sizing:open_host_tier",
        "v1.engine.core:EngineCore.", _initialize_kv_caches="vllm_config"),

    *_rows(Stage.SCHEDULER, How.OVERRIDE, "engine.scheduler.scheduler:EvictingScheduler",
        "v1.core.sched.scheduler:Scheduler.",
        __init__="vllm_config kv_cache_config structured_output_manager block_size "
        "hash_block_size= mm_registry= include_finished_set= collect_stats=",
        add_request="request",
        schedule="throttle_prefills=",
        _get_local_prefix_cache_hit="request max_cache_hit_length=",
        _clip_prefill_chunk_end="request num_computed_tokens num_new_tokens",
        _update_waiting_for_remote_kv="request",
        has_finished_requests="",
        _preempt_request="request timestamp drop_stale_output=",
        update_from_output="scheduler_output model_runner_output",
        _free_request="request delay_free_blocks="),
    *_rows(Stage.SCHEDULER, How.ACCESS, "engine.scheduler.scheduler:EvictingScheduler",
        "v1.core.sched.scheduler:Scheduler.",
        grammar_compile_error_reqs=None, prefill_chunk_alignment=None),
    *_rows(Stage.SCHEDULER, How.ACCESS, "engine.scheduler.pool_view:PoolView",
        "v1.core.sched.scheduler:Scheduler.", _inflight_prefills=None),
    *_rows(Stage.SCHEDULER, How.ACCESS, "engine.scheduler.request_table:RequestTable",
        "v1.request:Request.", _block_hasher=None, prefix_cache_hit_limit=None),
    *_rows(Stage.SCHEDULER, How.OVERRIDE, "engine.scheduler.block_manager:EvictingManager",
        "v1.core.single_type_kv_cache_manager:FullAttentionManager.",
        __init__="...",
        max_allocated_blocks_per_request="config block_size dcp_sharded vllm_config",
        get_num_blocks_to_allocate="request_id num_tokens new_computed_blocks "
        "total_computed_tokens num_local_computed_tokens num_tokens_main_model "
        "apply_admission_cap= prefill_end=",
        allocate_new_blocks="request_id num_tokens num_tokens_main_model",
        allocate_external_computed_blocks="request_id num_local_computed_tokens "
        "num_external_computed_tokens record_for_zeroing= num_tokens_main_model=",
        cache_blocks="request num_tokens retention_interval= replay_boundaries",
        pop_blocks_for_free="request_id"),
    *_rows(Stage.SCHEDULER, How.WRAP_ONE, "engine.scheduler.other_groups:hook_other_groups",
        "v1.core.kv_cache_coordinator:KVCacheCoordinator.",
        remove_skipped_blocks="request_id processed_computed_tokens num_prompt_tokens=",
        cache_blocks="request num_computed_tokens"),
    *_rows(Stage.SCHEDULER, How.WRAP_ONE, "engine.scheduler.other_groups:hook_other_groups",
        "v1.core.single_type_kv_cache_manager:MambaManager.",
        prepare_prefill_checkpoint="request total_computed_tokens num_tokens_main_model ..."),
    *_rows(Stage.SCHEDULER, How.WRAP_ONE, "engine.scheduler.scheduler:EvictingScheduler",
        "v1.core.kv_cache_manager:KVCacheManager.", allocate_slots="request num_new_tokens ..."),
    *_rows(Stage.SCHEDULER, How.WRAP, "engine.scheduler.stats:connect_workers",
        "v1.engine.core:EngineCore.", add_request="request request_wave="),
    *_rows(Stage.SCHEDULER, How.ADD, "engine.scheduler.stats:snapshot",
        "v1.engine.core:EngineCore.", kvevict_snapshot=None),
    *_rows(Stage.SCHEDULER, How.ADD, "engine.scheduler.scheduler:hold_back",
        "v1.engine.core:EngineCore.", kvevict_hold_back=None),

    *_rows(Stage.CONNECTOR, How.WRAP_ONE, "engine.scheduler.connectors.holding:HoldingAdapter",
        "distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1.",
        has_pending_block_frees=""),
    *_rows(Stage.CONNECTOR, How.REPLACE, "engine.scheduler.connectors.holding:HoldingAdapter",
        "v1.request:Request.", skip_reading_external_kv=None),

    *_rows(Stage.OFFLOADING, How.WRAP_ONE,
        "engine.scheduler.connectors.offloading:OffloadingAdapter",
        "distributed.kv_transfer.kv_connector.v1.offloading_connector:OffloadingConnector.",
        _max_loadable_tokens="request num_computed_tokens"),
    *_rows(Stage.OFFLOADING, How.ACCESS, "engine.scheduler.connectors.offloading:OffloadingAdapter",
        "distributed.kv_transfer.kv_connector.v1.offloading.scheduler:"
        "OffloadingConnectorScheduler.",
        _req_status=None, _job_statuses=None, _current_batch_jobs_to_flush=None,
        _current_batch_write_candidate_block_ids=None),

    *_rows(Stage.NIXL, How.WRAP_ONE, "engine.scheduler.connectors.nixl:NixlAdapter",
        "distributed.kv_transfer.kv_connector.v1.nixl.connector:NixlConnector.",
        get_num_new_matched_tokens="request num_computed_tokens",
        request_finished_all_groups="request block_ids"),
)
# fmt: on

_applied: set[Patch] = set()


class HookError(RuntimeError):
    """Says how vLLM differs from what a patch was written against."""


def _parameters(function: Callable[..., object]) -> list[str]:
    stars: dict[object, str] = {
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    return [
        stars.get(each.kind, "") + each.name + ("" if each.default is each.empty else "=")
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def mentions(patch: Patch) -> list[str]:
    """Return the lines of vLLM that name an `ACCESS` row's attribute, which no class has."""
    bases = inspect.getmro(cast(type, patch.owner))
    modules = dict.fromkeys(base.__module__ for base in bases if base.__module__.startswith("vllm"))
    source = "".join(inspect.getsource(sys.modules[module]) for module in modules)
    lines = (line.strip() for line in source.splitlines() if patch.attribute in line)
    return [line for line in lines if re.search(rf"\b{patch.attribute}\b", line)]


def _check(patch: Patch, owner: object = None) -> None:
    needs = f"vllm-kvevict needs {patch.name}"
    try:
        if patch.how is How.ACCESS and mentions(patch):
            return
        target = getattr(patch.owner if owner is None else owner, patch.attribute)
    except (ImportError, AttributeError):
        raise HookError(f"{needs}, as in vLLM {SUPPORTED}, but this vLLM has none.") from None
    if patch.parameters is None or target.__module__.startswith("vllm_kvevict"):
        return  # an attribute, or what an earlier engine in this process has replaced
    expected = patch.parameters.split()
    found = _parameters(target)
    if expected[-1:] == ["..."]:  # backends differ in the rest, and in what they make optional
        found = [*(name.rstrip("=") for name in found[: len(expected) - 1]), "..."]
    if found != expected:
        raise HookError(
            f"{needs}({', '.join(expected)}), as in vLLM {SUPPORTED}, "
            f"but this vLLM's takes ({', '.join(_parameters(target))})."
        )


def check(*stages: Stage) -> None:
    """Raise `HookError` unless vLLM is as these stages' rows describe it."""
    for patch in PATCHES:
        if patch.stage in stages and patch.how not in (How.ADD, How.WRAP_ONE):
            _check(patch)


def apply(stage: Stage) -> None:
    """Make the stage's changes to vLLM's classes and modules, each once."""
    for patch in PATCHES:
        if patch.stage is stage and patch.how in (How.WRAP, How.ADD) and patch not in _applied:
            ours = pkgutil.resolve_name(f"vllm_kvevict.{patch.by}")
            if patch.how is How.ADD:
                setattr(patch.owner, patch.attribute, ours)
            else:
                Hook(patch.owner, patch.attribute, ours)
            _applied.add(patch)


def install(stage: Stage) -> None:
    check(stage)
    apply(stage)


def wrap_one(instance: object, name: str, wrapper: Callable[..., object]) -> Hook:
    """Check and wrap an object's method. `name` is its row's, such as "AttentionImpl.forward"."""
    (patch,) = (each for each in PATCHES if each.how is How.WRAP_ONE and each.name == name)
    _check(patch, instance)
    return Hook(instance, patch.attribute, wrapper)
