"""Starting, access, disconnects and stopping."""

import json
import re
import shutil
import socket
import subprocess

import httpx
import pytest

from tests.servers import COMMAND, serving, user

pytestmark = pytest.mark.slow

HELLO = {"messages": user("Hi"), "max_tokens": 2}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_a_public_address_gets_a_key(random_model_folder):
    with serving(random_model_folder, "--host", "0.0.0.0") as server:
        key = re.search(r"made for this run: (\S+)", server.log)[1]
        for headers in ({}, bearer(key[:-1]), {"Host": "localhost/health?"}, {"Authorization": b"Bearer \xe9"}):
            refusal = server.post(HELLO, headers=headers)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (401, "invalid_api_key")
        assert httpx.get(f"{server.url}/models").status_code == 401
        assert httpx.get(server.url.removesuffix("v1") + "health").status_code == 200
        curl = re.search(r"^curl .*", server.log, re.MULTILINE)[0].replace('"temperature"', '"max_tokens": 1, "seed"')
        assert "choices" in json.loads(subprocess.run(curl, shell=True, capture_output=True).stdout)


def test_a_given_key_and_name_and_the_models_own_defaults(random_model_folder, tmp_path):
    folder = shutil.copytree(random_model_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    with serving(folder, "--served-model-name", "small", TOOLJIG_API_KEY="s3cret") as server:

        def post(**changes):
            return server.post(HELLO | changes, headers=bearer("s3cret")).json()

        assert server.post(HELLO).status_code == 401
        assert post(model="small")["model"] == "small"
        assert post(model="gpt-4o")["error"]["code"] == "model_not_found"
        assert post(seed=1)["choices"] == post(seed=2)["choices"] != post(seed=2, top_k=0)["choices"]
        assert "s3cret" not in server.log


def test_defaults_fill_what_a_request_leaves_out(random_model_folder, tmp_path):
    template = (random_model_folder / "chat_template.jinja").read_text()
    (tmp_path / "template").write_text("{{ motto }}" + template)
    flags = ["--chat-template", tmp_path / "template", "--default-chat-template-kwargs", '{"motto": "Carpe diem"}']
    with serving(*flags, "--temp", 0, "--max-tokens", 3, "--served-model-name", "local", random_model_folder) as server:

        def post(**changes):
            return server.post({"messages": user("Hi"), "ignore_eos": True} | changes).json()

        assert f"Loading {random_model_folder}" in server.log and post()["model"] == "local"
        assert [post(**limit)["usage"]["completion_tokens"] for limit in ({}, {"max_tokens": 5})] == [3, 5]
        assert post(seed=1)["choices"] == post(seed=2)["choices"] != post(seed=2, temperature=2)["choices"]
        assert post()["usage"]["prompt_tokens"] > post(chat_template_kwargs={"motto": ""})["usage"]["prompt_tokens"]


def test_web_pages_cannot_reach_a_server_without_a_key(babbler):
    for headers in ({"Origin": "https://site.example"}, {"Origin": "null"}, {"Host": "site.example"}, {"Host": "["}):
        assert babbler.post(HELLO, headers=headers).status_code == 403
    assert babbler.post(HELLO, headers={"Origin": "http://localhost:3000", "Host": "[::1]:80"}).status_code == 200


def test_no_auth_disconnects_and_sigterm(random_model_folder):
    with serving(random_model_folder, "--host", "0.0.0.0", "--no-auth", "--max-num-seqs", 1) as server:
        # With one slot, these 128 replies of 4,000 tokens would keep the next request waiting past its timeout.
        endless = HELLO | {"n": 128, "max_tokens": None, "ignore_eos": True}
        url = f"{server.url}/chat/completions"
        with httpx.stream("POST", url, json=endless | {"stream": True}) as reply:
            next(line for line in reply.iter_lines() if line and '"role"' not in line)
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(url, json=endless, timeout=0.5)
        assert server.post(HELLO, headers={"Host": "gpu-box"}).status_code == 200
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_start_up_faults_take_one_line(tmp_path):
    def failure(*arguments):
        run = subprocess.run([COMMAND, "serve", *map(str, arguments)], capture_output=True, text=True)
        assert run.returncode == 1 and "Traceback" not in run.stderr
        return run.stderr.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "change --host or --port" in failure("--port", taken.getsockname()[1])
    assert "--no-auth contradicts" in failure("--port", 0, "--no-auth", "--api-key", "k")
    assert failure(tmp_path, "--port", 0).startswith(f"tooljig: cannot serve {tmp_path}: ")
