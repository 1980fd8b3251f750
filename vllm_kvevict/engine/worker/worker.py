"""The worker's hooks, for GPUs and CPUs alike. `worker_class` mixes them into the platform's."""

from dataclasses import replace
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.worker.worker_base import WorkerBase

from vllm_kvevict.engine.config import OTHER_MODEL, on_cpu, refuse
from vllm_kvevict.engine.hooks import require
from vllm_kvevict.engine.scheduling.manager import EvictingManager, tokens_in
from vllm_kvevict.engine.worker import memory
from vllm_kvevict.engine.worker.audit import Audit
from vllm_kvevict.engine.worker.evictor import Evictor
from vllm_kvevict.engine.worker.layers import evicting_layers

logger = init_logger("vllm.kvevict")

SURVIVES_SLEEP = "runtime"
"""The tag of the memory that vLLM's sleep mode moves to the host, and later back."""


class EvictingWorker(WorkerBase):
    evictor: Evictor | None = None
    """`None` on a pipeline stage that has no full-attention layer."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        require(self.model_runner, "prepare_attn", "req_states")
        if layers := evicting_layers(self.vllm_config):
            with self._maybe_get_memory_pool_context(SURVIVES_SLEEP):
                self.evictor = Evictor(self.vllm_config, self.model_runner, layers)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        configs = super().get_kv_cache_layer_configs()
        for name, config in configs.items():
            if self.evictor and name in self.evictor.layers:
                configs[name] = replace(config, manager_config=EvictingManager.config())
            elif issubclass(config.manager_cls, FullAttentionManager):
                raise refuse(f"the layer {name}: its cache grows, but cannot be cut", OTHER_MODEL)
        return configs

    def determine_available_memory(self) -> int:
        """Less what eviction needs, which vLLM's memory profile never sees."""
        available, cache = super().determine_available_memory(), self.cache_config
        if self.evictor is None or on_cpu() or cache.num_gpu_blocks_override:
            return available
        ours = self.evictor.footprint
        if cache.enable_extensible_kv_cache:  # which is sized again after warm-up
            return memory.pool_bytes(ours, available, ours.query_bytes)
        return memory.pool_bytes(ours, available, ours.query_bytes, ours.reserved_bytes)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        if self.evictor:
            with torch.inference_mode(), self._maybe_get_memory_pool_context(SURVIVES_SLEEP):
                self.evictor.attach()

    def compile_or_warm_up_model(self) -> Any:
        result = super().compile_or_warm_up_model()
        self._measured_blocks = measured = result.num_kv_blocks
        if measured is None:
            self._pool_is_final()
        elif self.evictor:
            pool = self.model_runner.extensible_kv_cache
            usable = memory.blocks_beside_reserve(self.evictor.footprint, pool, measured)
            return result._replace(num_kv_blocks=usable)
        return result

    def extend_kv_cache(self, num_blocks: int) -> None:
        super().extend_kv_cache(num_blocks)
        memory.lift_allocator_cap(self.model_runner.extensible_kv_cache, self._measured_blocks)
        self._pool_is_final()

    def _pool_is_final(self) -> None:
        if not (evictor := self.evictor):
            return
        if not on_cpu():
            tokens = tokens_in(self.model_runner.kv_cache_config)
            evictor.cache.tile_size = evictor.footprint.tile_size(tokens)
        queries, reserved = self.kvevict_bytes()
        logger.info(
            "KV eviction is on for %d layers. Beside the cache it holds %.0f MiB of queries "
            "(--kv-rings %d) and %.0f MiB for restkv, and keeps %.0f MiB free for cuts.",
            len(evictor.layers),
            queries / memory.MIB,
            evictor.queries.first_spill // evictor.queries.ring,
            evictor.output_metric.nbytes / memory.MIB,
            reserved / memory.MIB,
        )

    def kvevict_bytes(self) -> tuple[int, int]:
        """What holds queries, and what is kept free for cuts. On a CPU nothing need be."""
        if self.evictor is None:
            return 0, 0
        tokens = tokens_in(self.model_runner.kv_cache_config)
        reserved = 0 if on_cpu() else self.evictor.footprint.reserved_bytes(tokens)
        return self.evictor.queries.data.nbytes, reserved

    @torch.inference_mode()
    def execute_model(self, scheduler_output: Any) -> Any:
        step, runner = getattr(scheduler_output, "kvevict", None), self.model_runner
        for request_id in step.replaced if step else ():
            empty = tuple(list[int]() for _ in runner.kv_cache_config.kv_cache_groups)
            index = runner.req_states.req_id_to_index[request_id]
            runner.block_tables.append_block_ids(index, empty, overwrite=True)
        if self.evictor is None:
            return super().execute_model(scheduler_output)
        self.evictor.begin(scheduler_output)
        output = super().execute_model(scheduler_output)
        self.evictor.finish()
        return output

    def kvevict_seconds(self) -> list[float]:
        return self.evictor.stopwatch.drain() if self.evictor else []

    @torch.inference_mode()
    def kvevict_audit(self, action: str, *args: Any) -> Any:
        """For `kvevict check`: "start", then the methods of `Audit`."""
        if self.evictor is None:
            return None
        if action == "start":
            self._audit = Audit(self.evictor)
            return None
        return getattr(self._audit, action)(*args)
