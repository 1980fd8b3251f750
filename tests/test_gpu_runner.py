"""vLLM's GPU worker, attention backends and graphs, on the simulated GPU."""

import sys

import pytest

from tests.support import processes

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "scenario",
    [
        "defaults",
        "composite",
        "triton",
        pytest.param("flashinfer", marks=slow),
        pytest.param("fixed-pool", marks=slow),
    ],
)
def test_a_mixed_batch_matches_the_masked_reference(tmp_path, scenario):
    command = [sys.executable, "-m", "tests.support.simgpu.parity", scenario, tmp_path]
    done = processes.run(*command, env=processes.simulated_gpu(tmp_path))
    assert "requests matched" in done.stdout
