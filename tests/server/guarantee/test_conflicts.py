"""The real model, asked for values that its tools' schemas forbid."""

import json

import httpx
import pytest

from tests.servers import chunks, tool, user


def asking(question, name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"messages": user(question), "tools": [tool(name, parameters)], "temperature": 0, "max_tokens": 128}


REFUND = asking("Refund 2500 dollars.", "refund", amount={"type": "integer", "maximum": 1000})


def test_an_amount_past_its_maximum_is_never_cut_to_fit(granite):
    before = granite.metric("conflicts_total")
    (choice,) = granite.post(REFUND).json()["choices"]
    (conflict,) = choice["conflicts"]
    assert choice["message"]["content"] and "tool_calls" not in choice["message"]
    assert [conflict[key] for key in ("path", "keyword", "wanted", "outcome")] == [
        "/amount",
        "maximum",
        2500,
        "withdrawn",
    ]
    assert granite.metric("conflicts_total") == before + 1
    (line,) = [line for line in granite.log.splitlines() if "withdrawn" in line][-1:]
    assert "maximum" in line and "2500" not in line.partition("prompt_tokens")[2]


def test_the_request_chooses_between_an_error_and_the_masks_value(granite):
    error = granite.post(REFUND | {"on_conflict": "error"}).json()["error"]
    assert error["code"] == "tool_call_failed"
    assert all(part in error["message"] for part in ("'refund'", "/amount", "'maximum'", "wanted 2500"))
    assert chunks(granite, REFUND | {"on_conflict": "error"})[-1] == {"error": error}
    (call,) = granite.post(REFUND | {"on_conflict": "force"}).json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["amount"] <= 1000


@pytest.mark.parametrize("route", ["responses", "messages"])
def test_the_other_protocols_list_conflicts_too(granite, route):
    function = REFUND["tools"][0]["function"]
    body = {"input": "Refund 2500 dollars.", "tools": [{"type": "function", **function}], "max_output_tokens": 40}
    if route == "messages":
        tools = [{"name": "refund", "input_schema": function["parameters"]}]
        body = {"messages": REFUND["messages"], "tools": tools, "max_tokens": 40}
    reply = httpx.post(f"{granite.url}/{route}", json=body | {"temperature": 0}, timeout=120).json()
    assert [conflict["wanted"] for conflict in reply["conflicts"]] == [2500]


def test_an_address_gets_its_escapes(granite):
    request = asking("Open https://de.wikipedia.org/wiki/München", "open_url", url={"type": "string", "format": "uri"})
    (call,) = granite.post(request).json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"url": "https://de.wikipedia.org/wiki/M%C3%BCnchen"}
