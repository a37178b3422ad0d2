"""While the model loads, and at the shutdown timeout."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from tests.servers import COMMAND, serving, user, wait_until

pytestmark = pytest.mark.slow

AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


@pytest.mark.parametrize("prefix", [[], AS_PID_1], ids=["plain", "as PID 1"])
def test_a_loading_server_answers_503_and_obeys_sigterm(prefix, random_model_folder, tmp_path):
    if prefix and subprocess.run(" ".join([*prefix, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("needs PID namespaces")
    os.mkfifo(never_written := tmp_path / "template")
    command = [*prefix, COMMAND, "serve", random_model_folder, "--port", "0", "--chat-template", never_written]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if "Loading" in line)
            server = psutil.Process(process.pid).children()[0] if prefix else psutil.Process(process.pid)
            root = f"http://127.0.0.1:{server.net_connections()[0].laddr.port}"
            health = httpx.get(f"{root}/health", timeout=60)
            chat, messages = (httpx.post(f"{root}/v1/{path}", timeout=60) for path in ("chat/completions", "messages"))
            assert {(r.status_code, r.headers["retry-after"]) for r in (health, chat, messages)} == {(503, "1")}
            assert chat.json()["error"]["code"] == "model_loading"
            assert messages.json()["error"]["type"] == "overloaded_error"
            server.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_sigterm_does_not_wait_for_a_native_call():
    script = """
import hashlib, os, threading
from server.commands.signals import exit_at_once_on_signals
exit_at_once_on_signals()
threading.Timer(0.1, os.kill, [os.getpid(), 15]).start()
hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_the_shutdown_timeout_gives_each_open_request_an_error(random_model_folder):
    endless = {"messages": user("Hi"), "n": 128, "ignore_eos": True}
    flags = ["--shutdown-timeout", 1, "--max-num-seqs", 8]
    with serving(random_model_folder, *flags, OMP_NUM_THREADS="1") as server, ThreadPoolExecutor() as threads:
        with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60) as unfinished:
            unfinished.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            whole, streamed = (threads.submit(server.post, endless | {"stream": on}) for on in (False, True))
            wait_until(lambda: server.metric("num_requests_running") == 4)
            server.process.terminate()
            answer = unfinished.makefile("rb").read()
        assert answer.startswith(b"HTTP/1.1 503") and b"overloaded_error" in answer
        assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (503, "server_shutting_down")
        *_, last, done, _ = streamed.result().text.split("\n\n")
        assert (json.loads(last.removeprefix("data: "))["error"], done) == (
            whole.result().json()["error"],
            "data: [DONE]",
        )
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
