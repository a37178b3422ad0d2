"""The Dockerfile, as far as it can be tested without a Docker engine."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu.tokenizer import train_tokenizer
from tests.models import tiny_model

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def instructions(name):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{name} (.*)", text, re.MULTILINE)


def test_hadolint_finds_nothing():
    process = subprocess.run([BIN / "hadolint", "Dockerfile"], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_pins_satisfy_the_projects_dependencies(device):
    text = "".join((ROOT / "docs/requirements" / f"{name}.txt").read_text() for name in ("common", device))
    pins = dict(line.split("==") for line in text.splitlines() if not line.startswith(("#", "--")))
    for requirement in map(Requirement, PROJECT["project"]["dependencies"] + PROJECT["build-system"]["requires"]):
        assert requirement.specifier.contains(pins[canonicalize_name(requirement.name)]), requirement


def test_the_image_gets_every_package_and_the_build_context_has_it():
    copied = {source.rstrip("/") for line in instructions("COPY") for source in line.split()[:-1]}
    packages = {name.rstrip("*") for name in PROJECT["tool"]["setuptools"]["packages"]["find"]["include"]}
    assert copied >= packages | {"pyproject.toml", PROJECT["project"]["readme"]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))


@pytest.mark.slow
def test_the_entry_command_serves_behind_a_key_and_passes_the_health_check(tmp_path):
    tiny_model(300).save_pretrained(tmp_path)
    train_tokenizer(300).save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    environment = dict(entry.replace("/cache", str(tmp_path)).split("=") for entry in shlex.split(*instructions("ENV")))
    environment |= {"PORT": str(port), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    health_check = json.loads(instructions("HEALTHCHECK")[0].partition("CMD")[2])

    def is_healthy():
        return subprocess.run(health_check, env=environment, capture_output=True).returncode == 0

    assert not is_healthy()
    arguments = [tmp_path, "--device", "cpu", "--kv-cache-memory-bytes", "100000", "--served-model-name", "two words"]
    command = json.loads(*instructions("ENTRYPOINT")) + arguments
    with subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            key = next(line.split()[-1] for line in server.stdout if line.startswith("API key"))
            assert is_healthy()
            url = f"http://127.0.0.1:{port}/v1/chat/completions"
            body = {"model": "two words", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
            body["ignore_eos"] = True
            assert httpx.post(url, json=body, trust_env=False).status_code == 401
            reply = httpx.post(url, json=body, headers={"Authorization": f"Bearer {key}"}, trust_env=False)
            assert reply.json()["usage"]["completion_tokens"] == 2
        finally:
            server.terminate()  # as `docker stop` does: the signal must reach the server, not a shell
    assert server.returncode == 0
