"""The Triton kernels: their results under the interpreter, and that they compile for real GPUs."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
from numba.extending import is_jitted
from triton.backends.compiler import GPUTarget

from tests.support import counting, processes
from tests.support.marks import slow
from vllm_kvevict.cache.paged import PagedCache
from vllm_kvevict.cache.query_buffer import QueryBuffers
from vllm_kvevict.engine.cache_formats import Int4
from vllm_kvevict.eviction import selfcheck
from vllm_kvevict.kernels.numba import readahead as numba_readahead
from vllm_kvevict.kernels.numba.support import sources_digest
from vllm_kvevict.kernels.triton.backend import TritonKernels

SMALLEST_SHARED_MEMORY = 99 << 10  # sm_86 and sm_89
STEPS = ([(32768, 4096)], [(131000, 16384)], [(1153, 1024)] * 3, [(200, 128)])
SMALL = "Llama-3.1-8B"
LARGE = "Llama-3.3-70B, TP=4"


@pytest.mark.parametrize(
    "claim",
    [
        "have_no_race",
        "fill_the_device",
        "carry_scores_in_two_bytes",
        slow("match_torch"),
        slow("would_race_without_barriers"),
    ],
)
def test_in_the_interpreter_they(claim):
    command = [sys.executable, "-m", "tests.support.simgpu.kernels", claim]
    assert "They do." in processes.run(*command, env=os.environ | {"TRITON_INTERPRET": "1"}).stdout


@pytest.fixture
def compiled(monkeypatch, capability):
    """Let Triton's own JIT specialize and compile each launch for that GPU, and run none."""
    found = {}
    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        found[kernel.hash] = kernel

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return found


def start_up(layers):
    """Launch what the self-check does. Meta tensors have no values, so it cannot compare them."""
    kernels = TritonKernels(selfcheck._random_layers(layers))
    selfcheck._results_of_ops(kernels)
    with contextlib.suppress(NotImplementedError):
        selfcheck._check_recording(kernels, kernels)
    with contextlib.suppress(RuntimeError):
        selfcheck._evict_twice(kernels, score_bytes=2)


def forward(model, pipeline, num_tokens, layer):
    fused = torch.empty(num_tokens, model.heads + 2 * model.kv_heads, 128, device="meta").bfloat16()
    query = fused[:, : model.heads]
    table = torch.empty(1024, 8192, dtype=torch.int32, device="meta")
    pipeline.kernels.record(layer, query)
    model.own_attention(pipeline).attend(layer, table, query, 0.088, query.contiguous())


def stack_bytes(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    print(kernel.name, re.search(r"REG:\d+ STACK:\d+", usage)[0], kernel.metadata.shared)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize(
    ("name", "dtype", "capability"),
    [
        (SMALL, torch.bfloat16, 90),
        slow(SMALL, torch.float8_e4m3fn, 90),
        slow(LARGE, torch.bfloat16, 90),
        slow(SMALL, torch.bfloat16, 80),
        slow(SMALL, torch.float8_e4m3fn, 80),
        slow(SMALL, torch.bfloat16, 100),
    ],
    ids=str,
)
def test_start_up_compiles_all_that_real_requests_run_and_nothing_spills(
    compiled, tmp_path, name, dtype
):
    model = counting.MODELS[name]
    pipeline = model.pipeline(model.pool_tokens, dtype=dtype)
    start_up(pipeline.layers)
    forward(model, pipeline, 8192, 0)  # vLLM's warm-up
    at_start = set(compiled)
    for policy in ("recall", "snapkv", "readahead", "h2o", "tova", "lru"):
        for step in STEPS:
            requests = [pipeline.new_request(model.plan(policy, *each, dtype)) for each in step]
            for _ in range(2):
                pipeline.run(list(map(counting.next_task, requests)))
    for num_tokens, layer in ((1, 1), (16, 16)):
        forward(model, pipeline, num_tokens, layer)
    assert [kernel.name for key, kernel in compiled.items() if key not in at_start] == []
    assert len({kernel.name for kernel in compiled.values()}) == 15
    stacks = {kernel.name: stack_bytes(kernel, tmp_path) for kernel in compiled.values()}
    assert max(stacks.values()) < 64, stacks
    for kernel in compiled.values():
        assert kernel.metadata.shared <= SMALLEST_SHARED_MEMORY, kernel.name
        if kernel.name in ("read_cache", "attend_parts", "move"):
            wide = r"ld\.global\S*\.v4\.b32|cp\.async\.cg"
            assert re.search(wide, kernel.asm["ptx"]), f"{kernel.name} has no 16-byte loads"


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_kernels_for_int4_compile_and_do_not_spill(compiled, tmp_path):
    model = counting.MODELS[SMALL]
    entry = Int4(128, torch.uint8)
    plain = model.pipeline(4096).layers
    pool = torch.empty(1, 2, 16, entry.width, dtype=torch.uint8, device="meta")
    cache = PagedCache([pool], entry)
    layout = replace(plain.queries.layout, slot_bytes=entry.entry_bytes)
    layers = replace(plain, cache=cache, queries=QueryBuffers(cache, layout, [0], 8), host=None)
    start_up(layers)
    query = torch.empty(8, 8, 128, dtype=torch.bfloat16, device="meta")
    table = torch.empty(8, 64, dtype=torch.int32, device="meta")
    attention = TritonKernels(selfcheck._random_layers(layers)).own_attention(selfcheck.SIZES)
    attention.attend(0, table, query, 0.088, query.clone())
    stacks = {kernel.name: stack_bytes(kernel, tmp_path) for kernel in compiled.values()}
    assert {"read_cache", "attend_parts", "rotate", "column_sums"} <= stacks.keys()
    assert max(stacks.values()) < 64, stacks
    assert max(kernel.metadata.shared for kernel in compiled.values()) <= SMALLEST_SHARED_MEMORY


@pytest.mark.parametrize("constants", ["kernels/columns.py", "policies/readahead.py"])
def test_a_change_to_a_file_of_constants_gives_its_cpu_kernels_another_cache(tmp_path, constants):
    source = Path(numba_readahead.__file__)
    package = source.parents[2]
    copy = shutil.copytree(package, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    with (copy / constants).open("a") as file:
        file.write("ANOTHER = 9\n")
    assert sources_digest(copy / source.relative_to(package), copy) != sources_digest(source)
    assert is_jitted(numba_readahead.finish)
    assert sources_digest(source) in numba_readahead.finish._cache._cache_file._index_name
