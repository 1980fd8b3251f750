"""vLLM's GPU model runner and attention backends, under Triton's interpreter."""

import sys

import pytest

from tests.support import processes


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "TRITON_ATTN"])
def test_a_mixed_batch_matches_the_masked_reference(tiny, tmp_path, backend):
    plugin = "simgpu = tests.support.simgpu:register"
    env = processes.with_entry_point(tmp_path, "vllm.platform_plugins", plugin)
    env |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    module = "tests.support.simgpu.parity"
    done = processes.run(sys.executable, "-m", module, tiny("qwen2"), backend, env=env)
    assert "requests matched" in done.stdout
