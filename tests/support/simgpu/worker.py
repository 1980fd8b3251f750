import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # stubs out streams: must come first

import contextlib

import torch
from vllm.v1.attention.backends import fa_utils, flash_attn, triton_attn
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from tests.support.simgpu import interpreter


def flash_attention(q, k, v, out, cu_seqlens_q, seqused_k, max_seqlen_k, block_table, **options):
    """In place of the CUDA kernel. `k`, `v`: `[blocks, block_size, kv_heads, size]`."""
    assert options["causal"] and max_seqlen_k >= seqused_k.max()
    for row, length in enumerate(seqused_k.tolist()):
        tokens = slice(*cu_seqlens_q[row : row + 2].tolist())
        count = tokens.stop - tokens.start
        slots = torch.arange(length)
        where = block_table[row, slots // k.shape[1]].long(), slots % k.shape[1]
        out[tokens] = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in (q[tokens], k[where], v[where])),
            attn_mask=slots <= slots[-count:, None],
            scale=options["softmax_scale"],
            enable_gqa=True,
        ).transpose(0, 1)
    return out


def write_cache(key, value, key_cache, value_cache, slots, *options):
    """In place of vLLM's CUDA kernel."""
    real = slots >= 0
    where = slots[real] // key_cache.shape[1], slots[real] % key_cache.shape[1]
    key_cache[where], value_cache[where] = key[: len(real)][real], value[: len(real)][real]


class SimulatedWorker(Worker):
    def init_device(self):
        interpreter.speed_up()
        torch.accelerator.empty_host_cache = lambda: None
        torch.cuda.get_device_capability = lambda *args: (9, 0)
        topk_topp_sampler.HAS_TRITON = False  # that kernel does not run under the interpreter
        triton_attn.MIN_LAUNCH_GRID_SIZE_2D = 0  # the split decode kernel is too slow here
        fa_utils.get_flash_attn_version = flash_attn.get_flash_attn_version = lambda *a, **k: 2
        flash_attn.flash_attn_supports_sinks = lambda: False
        flash_attn.flash_attn_varlen_func = flash_attention
        flash_attn.reshape_and_cache_flash = write_cache
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        return 64 << 20

    def compile_or_warm_up_model(self):
        if getattr(self, "evictor", None):
            self.evictor.captured = True  # as under CUDA graphs: the forward pass skips nothing
        return CompilationTimes(language_model=0.0, encoder=0.0)
