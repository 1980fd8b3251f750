import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # stubs out streams: must come first

import contextlib

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import gpu_worker

from tests.support.simgpu import backends, graphs, interpreter, layers, memory, offloading


class SimulatedWorker(gpu_worker.Worker):
    """Warm-up, capture and the sizing of an extensible pool are vLLM's own."""

    def init_device(self):
        interpreter.speed_up()
        interpreter.round_fp8_to_nearest()
        layers.install(self.vllm_config)
        if self.vllm_config.kv_transfer_config:
            offloading.install()
        for part in (graphs, memory, backends):
            part.install()
        if "FLASHINFER" in str(self.vllm_config.attention_config.backend):
            backends.install_flashinfer()
        torch.accelerator.empty_host_cache = lambda: None
        torch.cuda.get_device_capability = lambda *args: (9, 0)
        topk_topp_sampler.HAS_TRITON = False  # that kernel does not run under the interpreter
        gpu_worker.kernel_warmup = lambda worker: None  # only CUDA libraries
        self.device = torch.device("cpu")
        self.init_free_memory = self.requested_memory = memory.device.total
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self._init_workspace_and_model_runner()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def _maybe_activate_jit_monitor(self):
        pass

    def extensible_kv_cache_unsupported_reason(self):
        return None

    @torch.inference_mode()
    def determine_available_memory(self):
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.profile_run()
        self.model_runner.profile_cudagraph_memory()  # on a pool and builders of its own
        return self.cache_config.kv_cache_memory_bytes or memory.device.free
