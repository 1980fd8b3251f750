"""vLLM's GPU worker, attention backends and graphs, on the simulated GPU."""

import sys

import pytest

from tests.support import processes
from tests.support.models import tokens

pytestmark = pytest.mark.engine

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "scenario",
    [
        "defaults",
        pytest.param("composite", marks=slow),
        pytest.param("triton", marks=slow),
        pytest.param("flashinfer", marks=slow),
        pytest.param("byte-budget", marks=slow),
        pytest.param("fixed-pool", marks=slow),
    ],
)
def test_a_mixed_batch_matches_the_masked_reference(tmp_path, scenario):
    command = [sys.executable, "-m", "tests.support.simgpu.parity", scenario, tmp_path]
    done = processes.run(*command, env=processes.simulated_gpu(tmp_path))
    assert "requests matched" in done.stdout


@slow
def test_a_server_whose_extensible_pool_is_short_reads_a_longer_prompt(tiny, tmp_path):
    env = processes.simulated_gpu(tmp_path, free_mib=1024 + 80)
    port = processes.free_port()
    model = tiny("wide")
    command = [
        processes.BIN / "kvevict",
        "serve",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--max-model-len", "4096", "--max-num-seqs", "4", "--max-num-batched-tokens", "512"]
    command += ["--enforce-eager"]
    with processes.listening(command, port, env=env) as client:
        pool = int(processes.metric(client, "kvevict_pool_tokens"))
        assert "Extended KV cache" in client.log() and 0 < pool < 3000
        body = {"prompt": tokens(pool + 100), "max_tokens": 3, "kv_capacity": 64, "kv_chunk": 1024}
        # Under recall, Triton's interpreter would take minutes over the prompt's later chunks.
        body |= {"kv_policy": "readahead", "kv_delay": 0, "ignore_eos": True}
        answer = client.post("/v1/completions", json=body).json()
        assert answer["usage"]["completion_tokens"] == 3
        assert answer["kv_eviction"]["evicted_tokens"] == pool + 100 - 64
        assert processes.metric(client, "kvevict_reserved_bytes") > 2**24
