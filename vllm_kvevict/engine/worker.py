"""The worker's hooks, for GPUs and CPUs alike. `worker_class` mixes them into the platform's."""

from dataclasses import replace
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.worker.worker_base import WorkerBase

from vllm_kvevict.compaction import STATE_BYTES_PER_ENTRY
from vllm_kvevict.engine.audit import Audit
from vllm_kvevict.engine.evictor import Evictor
from vllm_kvevict.engine.hooks import require
from vllm_kvevict.engine.layers import evicting_layers
from vllm_kvevict.engine.manager import EvictingManager

logger = init_logger("vllm.kvevict")


class EvictingWorker(WorkerBase):
    evictor: Evictor | None = None
    """`None` on a pipeline stage that has no full-attention layer."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        require(self.model_runner, "prepare_attn", "req_states")
        if layers := evicting_layers(self.vllm_config):
            self.evictor = Evictor(self.vllm_config, self.model_runner, layers)
            logger.info(
                "KV eviction is on for %d layers. Recorded queries take up to %d MiB.",
                len(layers),
                self.evictor.queries.data.nbytes >> 20,
            )

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        configs = super().get_kv_cache_layer_configs()
        for name in self.evictor.layers if self.evictor else ():
            configs[name] = replace(configs[name], manager_config=EvictingManager.config())
        return configs

    def _without_reserve(self, pool_bytes: int) -> int:
        """Leave room for cuts, which vLLM's memory profile never sees."""
        if self.evictor is None or self.cache_config.kv_cache_memory_bytes:
            return pool_bytes
        entry = 2 * self.evictor.shape.head_size * self.model_config.dtype.itemsize
        return (
            (pool_bytes - self.evictor.scratch_bytes()) * entry // (entry + STATE_BYTES_PER_ENTRY)
        )

    def determine_available_memory(self) -> int:
        available = super().determine_available_memory()
        on_cpu = self.device.type == "cpu"  # where the pool is not all that is left
        if on_cpu or self.cache_config.enable_extensible_kv_cache:
            return available
        return self._without_reserve(available)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        if self.evictor:
            with torch.inference_mode():
                self.evictor.attach()

    def compile_or_warm_up_model(self) -> Any:
        result = super().compile_or_warm_up_model()
        if result.num_kv_blocks is None:
            return result
        # An extensible pool is sized here, from the memory that warm-up left free.
        pool = self.model_runner.kv_cache_config
        block_bytes = max(tensor.size for tensor in pool.kv_cache_tensors) // pool.num_blocks
        usable = self._without_reserve(result.num_kv_blocks * block_bytes)
        return result._replace(num_kv_blocks=max(usable // block_bytes, 1))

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
