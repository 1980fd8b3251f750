from vllm_kvevict.cpu.platform import PortableCpuPlatform


class SimulatedGpu(PortableCpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "tests.support.simgpu.worker.SimulatedWorker"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *args, **kwargs):
        return selected_backend.get_path()

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return False
