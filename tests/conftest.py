import os
from pathlib import Path

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

import pytest
from hypothesis import HealthCheck, settings

from tests.support import engines, models, processes

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny random model of the named architecture, saved once."""
    root = tmp_path_factory.mktemp("models")
    return lambda architecture="llama": models.save(architecture, root / architecture)


@pytest.fixture(scope="module")
def llm(tiny):
    """An in-process engine with the plugin on and a pool of 8,192 tokens."""
    with engines.offline(tiny()) as engine:
        yield engine


@pytest.fixture(scope="session")
def client(tiny):
    """For `kvevict serve` with an API key and a pool of 2,048 tokens."""
    flags = ["--api-key", processes.KEY, "--kv-protect", "12.5%", "--max-model-len", "4096"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with processes.server(tiny(), *flags) as client:
        client.headers["Authorization"] = f"Bearer {processes.KEY}"
        yield client


@pytest.fixture
def connection(client, tmp_path):
    """The options with which a command reaches that server."""
    return [
        "--url",
        str(client.base_url),
        "--api-key",
        processes.KEY,
        "--out",
        str(tmp_path / "out"),
    ]


@pytest.fixture(scope="session")
def public_data():
    """LongBench items and known scores, which are not part of the project."""
    folder = Path(os.environ.get("KVEVICT_TEST_DATA", processes.ROOT.parent / "shared/data"))
    if not (folder / "known-scores.jsonl").exists():
        pytest.skip("set KVEVICT_TEST_DATA to a folder with known-scores.jsonl and LongBench items")
    return folder
