"""Other eviction libraries. Each script here runs in an environment that the Makefile builds."""

import json
import subprocess
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent


def ask_peer(peer: str, script: str, job: dict[str, Any]) -> Any:
    command = [HERE.parents[1] / f".venv-{peer}/bin/python", HERE / f"{peer}_{script}.py"]
    printed = subprocess.check_output(command, input=json.dumps(job), text=True)
    return json.loads(printed.splitlines()[-1])
