"""Faults while serving, and at start-up."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.servers import COMMAND, serving, user, wait_until

pytestmark = pytest.mark.slow

LONG = {"messages": user("Hi"), "max_tokens": 1500, "ignore_eos": True, "stream": True}
# After the signal, the next step loses the device.
SABOTAGE = """
import signal
def lose_the_device(*_):
    from decoding.batch import DeviceLostError
    raise DeviceLostError
def sabotage(*_):
    from decoding.model.eager.runner import EagerRunner
    EagerRunner.run = lose_the_device
signal.signal(signal.SIGALRM, sabotage)
"""


def engine_of(server):
    (engine,) = psutil.Process(server.process.pid).children()
    return engine


def has_ended(process):
    """A container's PID 1 may never reap it."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def frames_around(server, interruption, **changes):
    with httpx.stream("POST", f"{server.url}/chat/completions", json=LONG | changes, timeout=120) as reply:
        lines = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        next(lines), next(lines)
        interruption()
        return list(lines)


def test_nan_ends_one_request_and_sigterm_lets_a_stream_finish(random_model_folder, tokenizer, tmp_path):
    folder = shutil.copytree(random_model_folder, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][tokenizer.encode("poison")] = float("nan")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    def fail_and_stop():
        reply = server.post({"messages": user("poison")})
        assert (reply.status_code, "not finite" in reply.json()["error"]["message"]) == (500, True)
        for number in (signal.SIGINT, signal.SIGTERM):  # a terminal and systemd send these to every process
            engine.send_signal(number)
        server.process.terminate()

    with serving(folder, "--shutdown-timeout", 600, OMP_NUM_THREADS="1") as server:
        engine = engine_of(server)
        unpoisoned = dict.fromkeys(tokenizer.encode("poison"), -100)
        *_, last, done = frames_around(server, fail_and_stop, logit_bias=unpoisoned)
        assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert server.process.wait(60) == 0 and not engine.is_running()


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGKILL], ids=["device lost", "killed"])
def test_when_the_engine_dies_streams_get_an_error_and_the_process_fails(number, random_model_folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    with serving(
        random_model_folder, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]), OMP_NUM_THREADS="1"
    ) as server:
        *_, last, done = frames_around(server, lambda: engine_of(server).send_signal(number))
        assert (json.loads(last)["error"]["type"], done) == ("server_error", "[DONE]")
        assert server.process.wait(60) != 0


def test_only_the_engine_loads_torch_and_it_does_not_outlive_a_killed_server(random_model_folder):
    with serving(random_model_folder, OMP_NUM_THREADS="1") as server:
        front, engine = psutil.Process(server.process.pid), engine_of(server)
        assert [any("libtorch" in m.path for m in p.memory_maps()) for p in (front, engine)] == [False, True]
        assert not engine.net_connections() and not any(c.laddr for c in engine.net_connections("unix"))
        with pytest.raises(httpx.TransportError):
            frames_around(server, server.process.kill)
        wait_until(lambda: has_ended(engine))


def test_a_client_that_stops_reading_loses_its_place(random_model_folder):
    body = json.dumps(LONG | {"n": 128, "max_tokens": None, "logprobs": True, "top_logprobs": 20}).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    flags = ["--client-timeout", 1, "--max-reply-tokens", 200_000]
    with serving(random_model_folder, *flags, OMP_NUM_THREADS="1") as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", urlsplit(server.url).port))
        stalled.sendall(head.encode() + body)
        wait_until(lambda: server.metric("num_requests_running") > 0)
        wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)
        assert server.metric("request_success_total") == server.metric("request_failure_total") == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(404, "RepoNotFound", "check the name"), (401, "GatedRepo", "it is gated"), (None, "", "cannot be reached")],
)
def test_a_model_that_cannot_be_had_takes_one_line(status, code, cause, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if status:  # or the connection just closes
                self.send_response(status)
                self.send_header("X-Error-Code", code)
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        run = subprocess.run(
            [COMMAND, "serve", "some/model", "--port", "0"], env=environment, capture_output=True, text=True
        )
        hub.shutdown()
    _loading, line = run.stderr.splitlines()
    assert run.returncode == 1 and cause in line
