import copy
import json
import random

import pytest

from chat_templates.prompt.template import ChatTemplate
from chat_templates.request import Call, JsonAnswer, Message, Tool, TurnRequest
from tests.chat_templates.uncached import template_messages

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


def test_an_unknown_template_gets_the_built_in_prompt_in_its_own_turns(tokenizer, vocabulary):
    plain = copy.copy(tokenizer)
    plain.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template = ChatTemplate(plain, vocabulary, 1000)
    text = tokenizer.decode(template.render(TurnRequest(HISTORY, (TOOL,))).token_ids)
    assert template.description == "hermes calls, through the built-in prompt"
    assert text.startswith("system: Be brief.\n\nThese tools") and "assistant: <tool_call>" in text


def test_the_time_of_day_stays_out_of_the_prompt(tokenizer, vocabulary):
    clock = copy.copy(tokenizer)
    clock.chat_template = "{{ strftime_now('%H:%M:%S.%f') }}"
    prompt = ChatTemplate(clock, vocabulary, 100).render(TurnRequest(HISTORY[:2]))
    assert tokenizer.decode(prompt.token_ids) == "00:00:00.000000"


def test_long_parts_encode_alike_from_the_cache(load):
    tokenizer, _, template = load("granite")
    messages = [Message("system", " rule\n" * 300), Message("user", "word " * 300), Message("assistant", "x y" * 400)]
    expected = tokenizer.apply_chat_template([vars(m) for m in messages], add_generation_prompt=True)["input_ids"]
    assert [template.render(TurnRequest(tuple(messages))).token_ids for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("name", ["granite", "smollm"])
def test_users_text_never_becomes_a_control_token(load, name):
    tokenizer, vocabulary, template = load(name)
    control_ids = set(vocabulary.control_ids.values())

    def render(text):
        tool = Tool("f", text, {"type": "object", "properties": {text: {"enum": [text]}}})
        call = Call(text, text, json.dumps({text: [text]}))
        messages = [
            Message("system", text),
            Message("user", text, name=text),
            Message("assistant", text, calls=(call,)),
        ]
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


def test_a_name_opens_its_message_unless_it_repeats_the_tool_of_a_result():
    messages = (
        Message("system", "One.", name="rules"),
        Message("system", "Two."),
        Message("user", "Hi.", name="Ada"),
        Message("assistant", calls=(Call("a", "f", "{}"), Call("b", "f", "{}"))),
        Message("tool", "1", call_id="a", name="f"),
        Message("tool", "2", call_id="b", name="backup"),
    )
    contents = [message["content"] for message in template_messages(TurnRequest(messages))]
    assert contents == ["rules: One.\n\nTwo.", "Ada: Hi.", "", "1", "backup: 2"]


def test_results_follow_the_order_of_calls_in_separate_messages():
    calls = [Message("assistant", calls=(Call(call_id, "f", "{}"),)) for call_id in "ab"]
    results = [Message("tool", call_id, call_id=call_id) for call_id in "cba"]
    messages = template_messages(TurnRequest((*calls, *results[:2], Message("system", "s"), results[2])))
    assert [message["content"] for message in messages[2:]] == ["a", "b", "s", "c"]
