"""The files in `deploy/`, and the programs that `make tools` installs to test them."""

import json
import os
import shutil

import pytest
import yaml

from tests.support import processes

DEPLOY = processes.ROOT / "deploy"
TOOLS = processes.ROOT / ".venv-tools"
SECRETS = {"VLLM_API_KEY": processes.KEY, "GRAFANA_ADMIN_PASSWORD": "another"}


def program(name):
    folders = [str(TOOLS / "bin"), str(TOOLS / "node_modules/.bin"), os.environ["PATH"]]
    if not (path := shutil.which(name, path=os.pathsep.join(folders))):
        assert not os.environ.get("CI"), f"{name} is not installed"
        pytest.skip(f"{name} is not installed: run `make tools`")
    return path


def compose(file, variables, check=True):
    command = [
        program("docker-compose"),
        "--env-file",
        DEPLOY / ".env.example",
        "-f",
        DEPLOY / file,
    ]
    done = processes.run(
        *command, "config", "--format", "json", env=os.environ | variables, check=check
    )
    return json.loads(done.stdout)["services"] if check else done


def image_version(service):
    services = yaml.safe_load((DEPLOY / "services.yaml").read_text())["services"]
    return services[service]["image"].rpartition(":")[2].removeprefix("v")


def dashboards():
    paths = sorted((DEPLOY / "grafana/dashboards").glob("*.json"))
    return [json.loads(path.read_text()) for path in paths]
