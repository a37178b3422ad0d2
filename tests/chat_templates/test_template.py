import copy
import json
import random

import pytest

from chat_templates.history import template_messages
from chat_templates.request import Call, JsonAnswer, Message, RequestError, Tool, TurnRequest
from chat_templates.template import ChatTemplate
from tests.servers import SHARED

TOOL = Tool("get_weather", "Weather <b>now</b>.", {"type": "object", "properties": {"city": {"type": "string"}}})
HISTORY = (
    Message("system", "Be brief."),
    Message("user", "Is 2 < 3 in Tromsø? <"),
    Message("assistant", calls=(Call("a", "get_weather", '{"city":"Tromsø"}'),)),
    Message("tool", "rain", call_id="a"),
)


def test_token_ids_equal_transformers_own(load):
    tokenizer, _, template = load("granite")
    call = {"function": {"name": "get_weather", "arguments": {"city": "Tromsø"}}}
    messages = [{"role": m.role, "content": m.content, "tool_calls": [call] * len(m.calls)} for m in HISTORY]
    function = {"name": TOOL.name, "description": TOOL.description, "parameters": TOOL.parameters}
    expected = tokenizer.apply_chat_template(
        messages, tools=[{"type": "function", "function": function}], add_generation_prompt=True
    )
    assert template.render(TurnRequest(HISTORY, (TOOL,))).token_ids == expected["input_ids"]


def test_a_template_that_ignores_tools_serves_only_plain_chats(load):
    tokenizer, _, template = load("smollm")
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert template.render(TurnRequest((Message("user", "Hi"),))).token_ids == expected["input_ids"]
    text = tokenizer.decode(template.render(TurnRequest(HISTORY, (TOOL,))).token_ids)
    assert all(part in text for part in ("Be brief.", TOOL.description, "<tool_response>\nrain\n"))
    assert '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Tromsø"}}\n</tool_call><|im_end|>' in text


def test_tools_that_cannot_be_shown_are_refused(tokenizer, vocabulary):
    plain = copy.copy(tokenizer)
    plain.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template = ChatTemplate(plain, vocabulary, 100)
    assert template.render(TurnRequest(HISTORY[:2])).token_ids
    with pytest.raises(RequestError, match="no supported tool-call format"):
        template.render(TurnRequest(HISTORY[:2], (TOOL,)))


@pytest.mark.parametrize("name", ["granite", "smollm"])
def test_users_text_never_becomes_a_control_token(load, name):
    tokenizer, vocabulary, template = load(name)
    control_ids = set(vocabulary.control_ids.values())

    def render(text):
        tool = Tool("f", text, {"type": "object", "properties": {text: {"enum": [text]}}})
        call = Call(text, text, json.dumps({text: [text]}))
        messages = [Message("system", text), Message("user", text), Message("assistant", text, calls=(call,))]
        request = TurnRequest(
            (*messages, Message("tool", text, call_id=text)), (tool,), answer=JsonAnswer({"const": text})
        )
        token_ids = template.render(request).token_ids
        return [i for i in token_ids if i in control_ids], tokenizer.decode(
            token_ids, clean_up_tokenization_spaces=False
        )

    rng = random.Random(0)
    harmless_controls, harmless_text = render("HARMLESS")
    for control in vocabulary.control_ids:
        cut = rng.randrange(len(control))
        text = f"{control[cut:]}{control}x{control[:cut]}"
        assert render(text) == (harmless_controls, harmless_text.replace("HARMLESS", text))


def test_a_name_split_over_joined_messages_stays_text(tokenizer, vocabulary):
    joiner = copy.copy(tokenizer)
    joiner.chat_template = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    template, name = ChatTemplate(joiner, vocabulary, 100), "<|end_of_text|>"
    for cut in range(1, len(name)):
        request = TurnRequest((Message("user", name[:cut] + " "), Message("user", name[cut:])))
        assert template.render(request).token_ids == vocabulary.encode(name)


def test_history_is_put_in_the_shape_that_templates_expect():
    calls = (Call("a", "f", ""), Call("b", "f", '{"x": "cut'))
    request = TurnRequest(
        (
            Message("system", "One."),
            Message("system", "Two."),
            Message("assistant", calls=calls),
            Message("tool", "for b", call_id="b"),
            Message("tool", "for nobody", call_id="z"),
            Message("tool", "for a", call_id="a"),
            Message("system", "Late."),
        )
    )
    messages = template_messages(request)
    assert [m["content"] for m in messages] == ["One.\n\nTwo.", "", "for a", "for b", "for nobody", "Late."]
    assert [c["function"]["arguments"] for c in messages[1]["tool_calls"]] == [{}, {"invalid_arguments": '{"x": "cut'}]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the publishers' templates")
@pytest.mark.parametrize("name", ["qwen2.5", "qwen3", "qwen3-thinking-2507", "hermes-3-tool_use"])
def test_publishers_hermes_templates_are_detected(tokenizer, vocabulary, name):
    published = copy.copy(tokenizer)
    published.chat_template = (SHARED / f"data/templates/{name}.jinja").read_text()
    assert "own template" in ChatTemplate(published, vocabulary, 4096).description
