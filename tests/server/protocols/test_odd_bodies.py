"""No body, however odd, gets a 500."""

import httpx
import pytest

from tests.servers import tool, user

HUGE = 10**400
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"const": 1}}}}


@pytest.mark.parametrize("field", ["seed", "top_k", "min_tokens", "thinking_token_budget", "max_repeated_calls"])
def test_an_integer_may_have_any_size(babbler, field):
    assert babbler.post({"messages": user("Go."), "max_tokens": 2, field: HUGE}).status_code == 200


@pytest.mark.parametrize("fields", [{"stop_token_ids": [HUGE]}, {"logit_bias": {str(HUGE): 1}}, {"seed": -HUGE}])
def test_an_impossible_id_or_seed_is_served_or_refused(babbler, fields):
    assert babbler.post({"messages": user("Go."), "max_tokens": 2, **fields}).status_code in (200, 400)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": user("Go."), "tools": [tool(**FUNCTION)], "max_tokens": 1}),
        ("messages", {"messages": user("Go."), "tools": [FUNCTION], "max_tokens": 1}),
        ("responses", {"input": "Go.", "tools": [FUNCTION], "max_output_tokens": 1}),
    ],
)
def test_a_body_that_is_read_on_a_thread_gets_the_same_answers(babbler, path, body):
    body = body | {"padding": "x" * 2**18}
    assert httpx.post(f"{babbler.url}/{path}", json=body, timeout=60).status_code == 200
    refused = httpx.post(f"{babbler.url}/{path}", json=body | {"tools": [], "tool_choice": "required"})
    assert refused.status_code == 400 and "no tool to call" in refused.text
