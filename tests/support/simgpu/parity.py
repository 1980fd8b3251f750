"""Run by `test_gpu_runner`, in a process that has the simulated platform."""

import sys

from tests.support import engines, reference
from tests.support.models import tokens
from vllm_kvevict import policies


def main(model, backend):
    thorough = backend == "FLASH_ATTN"  # interpreting the Triton attention kernel is slow
    names = policies.registry() if thorough else ("snapkv", "streaming", "random", "adakv")
    fields = {"kv_interval": 4, "kv_window": 6, "kv_pool": 3}
    cases = [(tokens(20), None)] + [
        (tokens(50 + i), fields | {"kv_policy": name, "kv_capacity": 20 + 2 * i})
        for i, name in enumerate(names)
    ]
    if thorough:
        cases.append(
            (tokens(150), fields | {"kv_capacity": 24, "kv_prefill": "chunked", "kv_chunk": 32})
        )
        cases.append((tokens(50), fields | {"kv_capacity": 30}))  # shares a prefix with another
    options = {"attention_backend": backend, "max_num_seqs": 16, "max_num_batched_tokens": 256}
    with engines.offline(model, 2048, {"uneven": True}, max_model_len=256, **options) as llm:
        evictor = engines.evictor(llm)
        assert type(evictor.runner).__name__ == "GPUModelRunner"
        assert type(evictor.cache).__name__ == "TritonCache"
        assert {layer.attn_backend.get_name() for layer in evictor.layers.values()} == {backend}
        reference.check(model, cases, engines.generate(llm, cases, max_tokens=14))
        assert engines.blocks_in_use(llm) == 0
    print(f"{len(cases)} requests matched")


if __name__ == "__main__":
    main(*sys.argv[1:])
