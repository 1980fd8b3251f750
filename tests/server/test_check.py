"""`kvevict check` passes a sound engine, and notices a broken one."""

import json
import re

import pytest

from tests.support import processes

pytestmark = pytest.mark.engine

NGRAM = '{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3}'
FAULTS = {
    "differs from the reference": (
        "PagedCache.copy = lambda *args: None; "
        "del base.BACKENDS['numba']"  # so that torch moves the entries
    ),
    "scored with the wrong queries": (  # in both backends, so that the self-check misses it
        "flip = lambda expect: lambda s, tokens, *args: expect(s, tokens.flip(0), *args); "
        "QueryBuffers.expect = flip(QueryBuffers.expect); "
        "NumbaKernels.expect_queries = flip(NumbaKernels.expect_queries)"
    ),
    "the scores differ from the policy's": (  # on the real pool alone, which the self-check misses
        "score = NumbaKernels.score; "
        "NumbaKernels.score = lambda s, batch: "
        "(score(s, batch), batch.scores.pow_(min(s.layers.shape[0], 2)))"
    ),
}


def check(model, *flags, **options):
    command = [processes.BIN / "kvevict", "check", model, "--num-gpu-blocks-override", "512"]
    return processes.run(*command, *flags, check=False, **options)


@pytest.mark.slow
def test_a_sound_engine_passes(tiny):
    flags = ["--kv-max-capacity", "32", "--max-num-batched-tokens", "128", "--api-key", "secret"]
    done = check(tiny("gemma3"), *flags, "--kv-protect-after", "secret:")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASSED: eviction is exact" in done.stdout and "recall" in done.stdout
    assert "NOTE: vLLM saw no GPU" in done.stdout
    report = done.stdout.split("```")[1]
    assert "Gemma3ForCausalLM" in report and '"max_capacity"' in report and "passed" in report
    assert "secret" not in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "graphs", "more", "reported"),
    [
        ("gemma4-shared", "FULL", "--attention-backend FLASH_ATTN", "Gemma4"),
        ("deepseek", "FULL_AND_PIECEWISE", "", "TRITON_MLA"),
        (
            "gpt-oss",
            "FULL_AND_PIECEWISE",
            f"--kv-cache-dtype fp8 --kv-offloading-size 0.01 --speculative-config {NGRAM}",
            r"fp8 cache.*speculation \(ngram.*offloading",
        ),
    ],
    ids=["shared-kv", "mla", "sinks-fp8-ngram-offloading"],
)
def test_on_a_gpu_it_checks_replayed_graphs(tiny, tmp_path, architecture, graphs, more, reported):
    env = processes.simulated_gpu(tmp_path) | {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    sizes = {"cudagraph_mode": graphs, "cudagraph_capture_sizes": [4, 16, 256]}
    flags = ["--max-model-len", "512", "--max-num-seqs", "16", "-cc", json.dumps(sizes)]
    done = check(
        tiny(architecture), *flags, *more.split(), "--max-num-batched-tokens", "256", env=env
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(rf"graphs +{graphs}, .*steps: \d+ FULL", done.stdout)
    assert "prefix hit" in done.stdout and re.search(reported, done.stdout, re.S)


@pytest.mark.parametrize("finding", FAULTS)
@pytest.mark.slow
def test_a_broken_engine_does_not(tiny, tmp_path, finding):
    source = "from vllm_kvevict.cache.paged import PagedCache\n"
    source += "from vllm_kvevict.cache.query_buffer import QueryBuffers\n"
    source += "from vllm_kvevict.kernels.numba.backend import NumbaKernels\n"
    source += "from vllm_kvevict.kernels import base\n"
    source += f"def register():\n    {FAULTS[finding]}"
    (tmp_path / "fault.py").write_text(source)
    env = processes.with_entry_point(tmp_path, "vllm.general_plugins", "fault = fault:register")
    done = check(tiny(), "--no-kv-uneven", "--kv-host-memory", "0", env=env | {"COLUMNS": "200"})
    assert ("NOTE: torch evicted" in done.stdout) == ("BACKENDS" in FAULTS[finding])
    assert done.returncode == 1
    assert f"FAIL: {finding}" in done.stdout and "NOT PASSED" in done.stdout


@pytest.mark.slow
def test_a_real_model_passes_in_bfloat16():
    done = check("HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "bfloat16")
    assert done.returncode == 0, done.stdout + done.stderr
