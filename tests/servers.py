"""Starts the real `tooljig serve` command for tests."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

COMMAND = os.environ.get("SERVER_COMMAND") or str(Path(sys.executable).with_name("tooljig"))
SHARED = Path(__file__).parents[2] / "shared"


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    url: str  # ends in /v1

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def root(self):
        return self.url.removesuffix("/v1")

    def metric(self, name, **options):
        text = httpx.get(f"{self.root}/metrics", **options).text
        return sum(map(float, re.findall(rf"^(?:tooljig_)?{name}(?:{{.*}})? (.*)", text, re.MULTILINE)))

    @property
    def client(self):
        return openai.OpenAI(base_url=self.url, api_key="unused", max_retries=0)

    def post(self, body, **options):
        return httpx.post(f"{self.url}/chat/completions", json=body, timeout=120, **options)


@contextmanager
def serving(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOOLJIG_")}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen(
            [COMMAND, "serve", *map(str, arguments), "--port", "0"],
            stdout=log,
            stderr=log,
            cwd=folder,
            env=inherited | environment,
        )
        try:
            log_path = Path(log.name)
            while not (found := re.search(r"curl (http://\S+/v1)/.*\n", log_path.read_text())):
                assert process.poll() is None, log_path.read_text()
                time.sleep(0.1)
            yield Server(process, log_path, found[1])
        finally:
            # Ray's processes end only if the server can tell them to.
            process.terminate() if "--replicas" in arguments else process.kill()
            process.wait()


def chunks(server, request):
    reply = server.post(request | {"stream": True})
    assert reply.headers["content-type"].startswith("text/event-stream")
    *frames, done, rest = reply.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def strict_json(text):
    def without_repeats(pairs):
        assert len(dict(pairs)) == len(pairs), text
        return dict(pairs)

    value = json.loads(text, object_pairs_hook=without_repeats)
    json.dumps(value, allow_nan=False)
    return value


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
