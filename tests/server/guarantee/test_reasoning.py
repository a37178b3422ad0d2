"""A model that always thinks, in another call format, both set by flags."""

import anthropic
import pytest

from tests.servers import serving, tool, user

pytestmark = pytest.mark.slow

FORCED = {"messages": user("Go."), "tools": [tool("ring")], "tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def thinker(random_model_folder, tokenizer, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(tokenizer.chat_template + "<think>\n")
    with serving(random_model_folder, "--chat-template", template, TOOLJIG_CALL_FORMAT="pythonic") as server:
        assert "pythonic calls, through the built-in prompt" in server.log
        yield server


def test_the_budget_ends_the_reasoning_and_the_constraint_follows(thinker):
    reply = thinker.post(FORCED | {"thinking_token_budget": 9, "seed": 1}).json()
    message = reply["choices"][0]["message"]
    assert message["reasoning_content"] == message["reasoning"] != ""
    assert message["tool_calls"][0]["function"] == {"name": "ring", "arguments": "{}"}
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 9 + 2  # with the closing tag's line
    plain = thinker.post({"messages": user("Go."), "max_tokens": 9, "chat_template_kwargs": {"thinking_budget": 3}})
    assert all(plain.json()["choices"][0]["message"][field] for field in ("reasoning", "content"))


@pytest.mark.parametrize("switch", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_reasoning_can_be_turned_off(thinker, switch):
    message = thinker.post(FORCED | switch).json()["choices"][0]["message"]
    assert "reasoning" not in message and message["tool_calls"]


def test_a_null_switch_leaves_reasoning_on(thinker):
    request = {"messages": user("Go."), "max_tokens": 3, "seed": 1, "chat_template_kwargs": {"enable_thinking": None}}
    assert thinker.post(request).json()["choices"][0]["message"]["reasoning"]


def test_reasoning_in_the_other_protocols(thinker):
    with thinker.client.responses.stream(model="x", input="Go.", max_output_tokens=5) as events:
        (item,) = list(events)[-1].response.output
    assert item.type == "reasoning" and item.content[0].text
    client = anthropic.Anthropic(base_url=thinker.root, api_key="unused")
    options = {"model": "x", "max_tokens": 12, "messages": user("Go.")}
    with client.messages.stream(**options, thinking={"type": "enabled", "budget_tokens": 4}) as events:
        thought, text = events.get_final_message().content
    assert thought.thinking and thought.signature and text.text
    assert [block.type for block in client.messages.create(**options).content] == ["text"]
