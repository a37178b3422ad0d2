"""Keys, origins and limits, on a server that has them set low."""

import json
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest
from pydantic import ValidationError

from server.protocols.openai.chat_request import ChatRequest
from tests.servers import serving, tool, user, wait_until

pytestmark = pytest.mark.slow

HELLO = {"messages": user("Hi"), "max_tokens": 2}
ENDLESS = HELLO | {"max_tokens": None, "ignore_eos": True}
KEY, OTHER_KEY = {"Authorization": "Bearer one"}, {"x-api-key": "two"}
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def strict(random_model_folder):
    limits = {"BODY_BYTES": 9000, "JSON_DEPTH": 9, "MESSAGES": 3, "TOOLS": 2, "STOP_STRINGS": 1, "OPEN_REQUESTS": 3}
    environment = {f"TOOLJIG_MAX_{name}": str(value) for name, value in limits.items()}
    environment |= {"TOOLJIG_API_KEY": "one, two", "TOOLJIG_PORT": "1", "TOOLJIG_NO_AUTH": "0", "OMP_NUM_THREADS": "1"}
    flags = ["--max-reply-tokens", 20_000, "--client-timeout", 1, "--max-num-seqs", 4, "--allowed-origins", ORIGIN]
    with serving(random_model_folder, *flags, **environment) as server:
        yield server


def test_every_route_but_health_and_the_page_needs_a_key(strict):
    spec = httpx.get(f"{strict.root}/openapi.json", headers=KEY).json()
    for path in {*spec["paths"], "/openapi.json", "/playground/__init__.py", "/health/x"} - {"/health"}:
        assert {httpx.request(method, strict.root + path).status_code for method in ("GET", "POST")} == {401}
    assert {httpx.get(strict.root + path).status_code for path in ("/", "/health", "/playground/main.js")} == {200}


def test_keys_share_no_prefixes(strict):
    request = HELLO | {"messages": user("A private matter. " * 20)}
    usages = [strict.post(request, headers=key).json()["usage"] for key in (KEY, KEY, OTHER_KEY)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, True, False]


def test_a_page_may_delete_and_read_the_request_id(strict):
    preflight = {"Origin": ORIGIN, "Access-Control-Request-Method": "DELETE"}
    assert httpx.options(f"{strict.url}/responses/x", headers=preflight).status_code == 200
    exposed = strict.post(HELLO, headers={"Origin": ORIGIN}).headers["access-control-expose-headers"]
    assert {"request-id", "x-request-id", "retry-after"} <= set(exposed.split(", "))


def test_cors_is_on_only_for_the_named_origin(strict, babbler):
    def allowed(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return httpx.options(f"{server.url}/chat/completions", headers=headers).headers.get(
            "access-control-allow-origin"
        )

    assert [allowed(strict, ORIGIN), allowed(strict, "https://b.example"), allowed(babbler, ORIGIN)] == [
        ORIGIN,
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("changes", "status", "flag"),
    [
        ({"user": "x" * 9000}, 413, "--max-body-bytes"),
        ({"metadata": json.loads("[" * 9 + "]" * 9)}, 400, "--max-json-depth"),
        ({"messages": user("Hi") * 4}, 400, "--max-messages"),
        ({"tools": [tool(name) for name in "abc"]}, 400, "--max-tools"),
        ({"stop": ["a", "b"]}, 400, "--max-stop-strings"),
        ({"n": 10**12}, 400, "--max-n"),
        (ENDLESS | {"n": 2, "logprobs": True, "top_logprobs": 20}, 400, "--max-reply-tokens"),
    ],
)
def test_a_refusal_names_its_limit(strict, changes, status, flag):
    reply = strict.post(HELLO | changes, headers=KEY)
    assert (reply.status_code, flag in reply.json()["error"]["message"]) == (status, True)


def test_a_reply_may_take_only_so_long(random_model_folder):
    with serving(random_model_folder, "--request-timeout", 1, OMP_NUM_THREADS="1") as server:
        reply = server.post(ENDLESS | {"n": 128})
    assert (reply.status_code, "--request-timeout" in reply.json()["error"]["message"]) == (408, True)


def test_a_large_n_blocks_nobody_and_a_full_queue_says_when_to_return(strict):
    def open_stream():
        body = ENDLESS | {"n": 128, "stream": True}
        return stack.enter_context(httpx.stream("POST", f"{strict.url}/chat/completions", json=body, headers=KEY))

    with ExitStack() as stack:
        open_stream(), open_stream()
        assert strict.post(HELLO, headers=KEY).status_code == 200
        assert strict.metric("num_requests_running", headers=KEY) == 2
        open_stream()
        refusal = strict.post(HELLO, headers=KEY)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    wait_until(lambda: strict.metric("kv_cache_usage_perc", headers=KEY) == 0)


def test_a_client_that_stops_sending_is_dropped(strict):
    with socket.create_connection(("127.0.0.1", urlsplit(strict.url).port), timeout=30) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nx-api-key: one\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_list_of_bad_items_costs_one_error():
    with pytest.raises(ValidationError) as raised:
        ChatRequest.model_validate(
            {"messages": [{"role": "user", "tool_calls": [0] * 9}] * 9, "logit_bias": {"a": 1, "b": 1}}
        )
    assert raised.value.error_count() == 2
