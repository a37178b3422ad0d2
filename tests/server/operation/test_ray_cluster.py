"""Joining a Ray cluster that already runs. The cluster is the test's own, on loopback."""

import os
import re
import secrets
import socket
import subprocess
import sys

import httpx
import pytest

from tests.servers import COMMAND, serving, user

pytestmark = pytest.mark.slow

# Runs a cluster with a Serve proxy until its input closes.
CLUSTER = """
import pathlib, sys, ray
from ray import serve
from server.ray.launch import _start_cluster
_start_cluster(pathlib.Path(sys.argv[1]), 2)
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
print("ADDRESS", ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


def test_a_running_proxy_gets_a_key_and_its_own_address_printed(random_model_folder, tmp_path):
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    private |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    options = {"env": os.environ | private, "text": True}
    command = [sys.executable, "-c", CLUSTER, tmp_path, str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as cluster:
        address = next(line.split()[1] for line in cluster.stdout if line.startswith("ADDRESS"))
        flags = [random_model_folder, "--replicas", "1", "--ray-address", address]
        too_many = [COMMAND, "serve", *flags, "--device", "cuda", "--replicas", "99"]
        refusal = subprocess.run(too_many, capture_output=True, **options)
        assert refusal.returncode == 1 and "GPU" in refusal.stderr.splitlines()[-1]
        with serving(*flags, "--device", "cpu", "--kv-cache-memory-bytes", "16M", **private) as server:
            assert server.url == f"http://127.0.0.1:{port}/v1"
            key = re.search(r"made for this run: (\S+)", server.log)[1]
            request = {"messages": user("Hi"), "max_tokens": 1}
            assert server.post(request).status_code == 401
            assert server.post(request, headers={"x-api-key": key}).status_code == 200
            assert httpx.get(f"{server.root}/health").status_code == 200
        cluster.communicate()
