import os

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

from tests.support import engines, models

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
