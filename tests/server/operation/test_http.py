"""Connections, bodies, headers, the log line and /metrics."""

import json
import random
import re
import socket
from urllib.parse import urlsplit

import httpx
import pytest
from pydantic import RootModel

from server.config.limits import Limits
from server.errors import LimitError
from server.http.body import parse_body
from tests.servers import tool, user, wait_until

HELLO = {"messages": user("Hi"), "max_tokens": 1}


def log_line(server, reply):
    request_id = reply.headers["request-id"]
    assert request_id == reply.headers["x-request-id"]
    wait_until(lambda: request_id in server.log)
    return next(line for line in server.log.splitlines() if request_id in line)


def test_the_log_has_the_date_and_a_bounded_path_that_stays_text(babbler):
    reply = httpx.get(f"{babbler.root}/a%0Ab%20%1B%25s{'c' * 5000}?key=hunter2")
    pattern = r'\d{4}-\d\d-\d\d [\d:]{8} INFO \w+ GET /a%0Ab%20%1B%25sc{184} 404 \d+ms error=404 cause="Not Found"'
    assert re.fullmatch(pattern, log_line(babbler, reply))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n": 999}, "--max-n"),
        ({"temperature": "hunter2"}, 'param=temperature cause="Invalid field (float_parsing)"'),
        ({"regex": "hunter2("}, "cause="),
        ({"grammar": "start: hunter2"}, "cause="),
        ({"tools": [tool("a")], "tool_choice": tool("hunter2")}, "param=tool_choice"),
        ({"response_format": {"type": "json_schema", "schema": {"pattern": "hunter2("}}}, "Invalid schema"),
        ({"messages": user("hunter2 " * 9000)}, "error=context_length_exceeded"),
    ],
)
def test_the_log_gives_a_refusals_cause_without_its_values(babbler, changes, cause):
    line = log_line(babbler, babbler.post(HELLO | changes))
    assert " 400 " in line and cause in line and "hunter2" not in line.lower()


def test_metrics_count_refusals_and_follow_accept(babbler):
    before = babbler.metric("refusals_total")
    for reply in (babbler.post(HELLO), babbler.post({}), httpx.get(f"{babbler.root}/nowhere")):
        log_line(babbler, reply)
    assert babbler.metric("refusals_total") == before + 2
    plain = httpx.get(f"{babbler.root}/metrics")
    assert "version=0.0.4" in plain.headers["content-type"] and 'refusals_total{code="",status="404"}' in plain.text
    modern = httpx.get(f"{babbler.root}/metrics", headers={"Accept": "application/openmetrics-text; version=1.0.0"})
    assert modern.headers["content-type"].startswith("application/openmetrics-text") and modern.text.endswith("# EOF\n")


def test_an_offer_to_upgrade_keeps_the_body(babbler):
    java = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    with httpx.Client(headers=java, timeout=120) as client:
        for padding in (0, 10**6, 0):
            body = HELLO | {"padding": "x" * padding}
            assert client.post(f"{babbler.url}/chat/completions", json=body).status_code == 200


def test_headers_cannot_grow_without_end(babbler):
    with socket.create_connection(("127.0.0.1", urlsplit(babbler.url).port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: ".ljust(2**16 + 1, b"a"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_lone_surrogates_and_a_byte_order_mark_are_repaired():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["\ud83d", "\ude00", "\\", "ud83d", "é"], k=rng.randrange(5)))
        body = rng.choice([b"", b"\xef\xbb\xbf"]) + json.dumps(text).encode()
        repaired = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse_body(body, RootModel[str], Limits()).root == repaired


def test_the_depth_limit_is_exact():
    rng = random.Random(0)
    for _ in range(200):
        value, depth = rng.choice([[], {}, [1], {"a": "b"}]), rng.randrange(3, 9)
        for _ in range(depth - 2):
            value = rng.choice([[None, value], {"a": [], "b": value}])
        Limits(max_json_depth=depth).check_body({"a": value})
        with pytest.raises(LimitError):
            Limits(max_json_depth=depth - 1).check_body({"a": value})
