"""Switches eviction on for engines whose `additional_config` has a `kvevict` entry."""

from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs

from vllm_kvevict.engine.hooks import around
from vllm_kvevict.planning.settings import read_server
from vllm_kvevict.version import require_supported_vllm, vllm_supported

MIDDLEWARE = "kvevict_server.middleware.EvictionMiddleware"


def install() -> None:
    @around(EngineArgs, "create_engine_config")
    def _(create: Callable[..., Any], self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        wanted = isinstance(self.additional_config, dict) and "kvevict" in self.additional_config
        if wanted:  # before the model is looked up, which can take a while
            require_supported_vllm()
            read_server(self.additional_config["kvevict"])
        config = create(self, *args, **kwargs)
        if vllm_supported():
            from vllm_kvevict.engine.frontend import admission

            admission.install()
        if wanted:
            switch_on(config)
        return config

    @around(AsyncEngineArgs, "from_cli_args")
    def _(read: Callable[..., Any], cls: type, args: Any) -> Any:
        # The server builds its app from this same namespace, after the engine.
        if vllm_supported() and MIDDLEWARE not in getattr(args, "middleware", [MIDDLEWARE]):
            args.middleware = [MIDDLEWARE, *args.middleware]
        return read(cls, args)


def switch_on(config: Any) -> None:
    from vllm_kvevict.engine import worker_class
    from vllm_kvevict.engine.config import check_defaults, check_features

    check_features(config)
    check_defaults(config)
    scheduler = "Async" if config.scheduler_config.async_scheduling else "Sync"
    config.scheduler_config.scheduler_cls = (
        f"vllm_kvevict.engine.scheduling.scheduler.{scheduler}Scheduler"
    )
    config.parallel_config.worker_cls = worker_class.name_for(config.parallel_config.worker_cls)
