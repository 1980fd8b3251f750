"""Released names that their modules no longer have."""

LEFT = {
    "vllm_kvevict.compaction": (
        "BLIND_POLICY BYTES_PER_ENTRY Held Job Plan Policy STATE_BYTES_PER_ENTRY selection"
    ),
    "vllm_kvevict.engine.admission": "Any VLLMValidationError around install outputs",
    "vllm_kvevict.engine.audit": "Any F Job Sequence around",
    "vllm_kvevict.engine.config": "Any",
    "vllm_kvevict.engine.evictor": (
        "Any Job NEVER PagedCache SPILL_ROWS Stopwatch Task accelerated around compaction "
        "current_platform np open_cache output_metric shape_of tile_size torch_utils"
    ),
    "vllm_kvevict.engine.exchange": "Any",
    "vllm_kvevict.engine.hooks": "Any",
    "vllm_kvevict.engine.manager": "dataclass policies",
    "vllm_kvevict.engine.messages": "Any SPILL_ROWS",
    "vllm_kvevict.engine.outputs": "Any around asdict install",
    "vllm_kvevict.engine.prompts": "HfRenderer around install safe_apply_chat_template",
    "vllm_kvevict.engine.scheduler": "EngineCore SPILL_ROWS around server_settings stats",
    "vllm_kvevict.engine.stats": "Any METHOD asyncio dataclass field snapshots",
    "vllm_kvevict.engine.switch": "Any AsyncEngineArgs EngineArgs around install",
    "vllm_kvevict.engine.worker": (
        "Any Audit EvictingManager EvictingWorker Evictor STATE_BYTES_PER_ENTRY WorkerBase "
        "evicting_layers init_logger logger replace require torch"
    ),
    "vllm_kvevict.locate": "DecodeStream bisect dataclass re secrets",
    "kvevict_server.body": "Exchange bad_value eviction_fields re",
    "kvevict_server.middleware": (
        "Any Callable Message OpenAIServingResponses around check_early functools read_body"
    ),
    "kvevict_server.response": "asdict",
    "kvevict_loadtest.evaluate": "summary",
    "kvevict_loadtest.load": "asyncio contextlib io os scoring warnings",
}
"""By the module's released path."""

HOMES = {
    "._compat": "NEVER install read_body",
    ".cache.paged": "PagedCache open_cache tile_size",
    ".cache.selfcheck": "accelerated",
    ".cut.compaction:": "compaction",
    ".cut.footprint": "BYTES_PER_ENTRY SPILL_ROWS STATE_BYTES_PER_ENTRY",
    ".cut.selection:": "selection",
    ".cut.state": "BLIND_POLICY Held",
    ".cut.state:PagedTask": "Job",
    ".engine.config": "server_settings",
    ".engine.frontend.admission": "check_early",
    ".engine.frontend.exchange": "Exchange",
    ".engine.frontend.occupancy": "snapshots",
    ".engine.frontend.outputs:": "outputs",
    ".engine.hooks": "around require",
    ".engine.messages": "Task",
    ".engine.messages:SNAPSHOT": "METHOD",
    ".engine.scheduling.manager": "EvictingManager",
    ".engine.scheduling.stats:": "stats",
    ".engine.worker.audit": "Audit",
    ".engine.worker.evictor": "Evictor",
    ".engine.worker.layers": "evicting_layers output_metric shape_of",
    ".engine.worker.stopwatch": "Stopwatch",
    ".engine.worker.worker": "EvictingWorker logger",
    ".errors": "bad_value",
    ".planning.settings": "eviction_fields",
    ".planning.timetable": "Plan",
    ".policies:": "policies",
    ".policies.base": "Policy",
    "asyncio:": "asyncio",
    "bisect:": "bisect",
    "collections.abc": "Callable Sequence",
    "contextlib:": "contextlib",
    "dataclasses": "asdict dataclass field replace",
    "functools:": "functools",
    "io:": "io",
    "kvevict_loadtest.scoring:": "scoring",
    "kvevict_loadtest.summary:": "summary",
    "numpy:": "np",
    "os:": "os",
    "re:": "re",
    "secrets:": "secrets",
    "starlette.types": "Message",
    "tokenizers.decoders": "DecodeStream",
    "torch.nn.functional:": "F",
    "torch:": "torch",
    "typing": "Any",
    "vllm.engine.arg_utils": "AsyncEngineArgs EngineArgs",
    "vllm.entrypoints.openai.responses.serving": "OpenAIServingResponses",
    "vllm.exceptions": "VLLMValidationError",
    "vllm.logger": "init_logger",
    "vllm.platforms": "current_platform",
    "vllm.renderers.hf": "HfRenderer safe_apply_chat_template",
    "vllm.utils.torch_utils:": "torch_utils",
    "vllm.v1.engine.core": "EngineCore",
    "vllm.v1.worker.worker_base": "WorkerBase",
    "warnings:": "warnings",
}
"""Where they are: a module that has the name, `module:` itself, or `module:another_name`."""
