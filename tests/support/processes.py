"""Child processes: servers on loopback, and tests that need an interpreter of their own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
KEY = "test-key"
BIN = Path(sys.executable).parent


def with_entry_point(folder, group, line):
    """An environment in which a package with this one entry point seems to be installed."""
    info = folder / "extra-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{line}\n")
    paths = filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def simulated_gpu(folder, free_mib=1536):
    """An environment in which vLLM finds `tests.support.simgpu` as its device."""
    env = with_entry_point(folder, "vllm.platform_plugins", "gpu = tests.support.simgpu:register")
    del env["TORCHDYNAMO_DISABLE"]
    return env | {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "SIMGPU_FREE_MIB": str(free_mib),
        "VLLM_DISABLE_COMPILE_CACHE": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=580, **options)
    assert not check or done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def listening(command, port, ready="/health", env=None, cwd=None):
    """Start a server, and yield a client for it once it answers."""
    env = {**(env or os.environ), "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    env["VLLM_LOGGING_LEVEL"] = "INFO"  # a load test in this process may have turned it down
    # By default vLLM closes an idle connection at 5 s, when httpx may just be reusing it.
    env["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"] = "3600"
    with (
        tempfile.NamedTemporaryFile("w+") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        process = subprocess.Popen(
            command, env=env, cwd=cwd, stdout=log, stderr=log, start_new_session=True
        )
        client.pid = process.pid
        client.log = Path(log.name).read_text

        def answers():
            assert process.poll() is None, client.log()[-8000:]
            with contextlib.suppress(httpx.TransportError):
                return client.get(ready).is_success

        try:
            wait_for(answers, 400)
            yield client
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its own session: only what it started
            process.wait()


def server(model, *flags, program=BIN / "kvevict", pool=2048, **options):
    port = free_port()
    command = [program, "serve", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    command += ["--served-model-name", "tiny", "--num-gpu-blocks-override", str(pool // 16 + 1)]
    return listening(command, port, **options)


def metric(client, name, **labels):
    """The sum of the matching samples on `/metrics`."""
    from prometheus_client.parser import text_string_to_metric_families

    return sum(
        sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
