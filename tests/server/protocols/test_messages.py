"""POST /v1/messages, through Anthropic's client."""

import json

import anthropic
import pytest
from pydantic import BaseModel

from tests.servers import tool, user

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "input_schema": CITY}
BASE = {"model": "claude-sonnet-4-5", "max_tokens": 200, "extra_body": {"temperature": 0}}


class Person(BaseModel):
    name: str
    age: int


def client_of(server):
    return anthropic.Anthropic(base_url=server.root, api_key="unused", max_retries=0)


def create(server, stream=False, **request):
    if not stream:
        return client_of(server).messages.create(**BASE | request)
    with client_of(server).messages.stream(**BASE | request) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_parallel_calls(granite, stream):
    messages = user("What is the weather in Oslo and in Lima?")
    asked = create(granite, stream, messages=messages, tools=[WEATHER])
    assert (asked.stop_reason, [block.input["city"] for block in asked.content]) == ("tool_use", ["Oslo", "Lima"])
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": [{"type": "text", "text": text}]}
        for block, text in zip(asked.content, ["17 degrees", "24 degrees"], strict=True)
    ]
    messages += [{"role": "assistant", "content": asked.content}, *user(results[::-1])]
    answer = create(granite, stream, messages=messages, tools=[WEATHER])
    assert answer.stop_reason == "end_turn" and answer.content[0].text.index("17") < answer.content[0].text.index("24")
    counted = client_of(granite).messages.count_tokens(model="x", messages=messages, tools=[WEATHER])
    assert counted.input_tokens == answer.usage.input_tokens + answer.usage.cache_read_input_tokens


def test_an_image_is_refused_from_the_user_but_not_from_a_tool(babbler):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content\[0\]\.type"):
        create(babbler, messages=user([image]))
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    messages = [*user("Look."), call, *user([{"type": "tool_result", "tool_use_id": "1", "content": [image]}])]
    assert create(babbler, messages=messages, max_tokens=2).stop_reason == "max_tokens"


def test_a_results_text_and_failure_reach_the_model_in_any_form(babbler):
    def reply(content, **fields):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": content, **fields}
        made = create(babbler, messages=[*user("Look."), call, *user([result])], max_tokens=4)
        return made.content, made.usage.input_tokens + made.usage.cache_read_input_tokens

    parts = [{"type": "text", "text": "Snow"}]
    assert reply([{"type": "document", "source": {"type": "text", "data": "Snow"}}]) == reply("Snow")
    assert reply([{"type": "document", "title": "A", "source": {"type": "content", "content": parts}}]) == reply(
        "A\nSnow"
    )
    assert reply([{"type": "search_result", "title": "A", "source": "B", "content": parts}]) == reply("A\nB\nSnow")
    assert reply("Snow", status="failed") == reply("Snow", is_error=True) == reply("Error: Snow")


def test_each_tool_choice(granite):
    def kinds(question, **choice):
        reply = create(granite, messages=user(question), tools=[WEATHER], tool_choice=choice, max_tokens=40)
        return [block.type for block in reply.content]

    both = "What is the weather in Oslo and in Lima?"
    assert kinds(both, type="auto", disable_parallel_tool_use=True) == ["tool_use"]
    assert kinds("Hello!", type="any") == kinds("Hello!", type="tool", name="get_weather") == ["tool_use"]
    assert "tool_use" not in kinds(both, type="none")


def test_format_prefill_and_stop_sequences(granite):
    parsed = client_of(granite).messages.parse(**BASE, messages=user("Ada is 36 years old."), output_format=Person)
    assert parsed.parsed_output == Person(name="Ada", age=36)
    messages = [*user("Count to nine."), {"role": "assistant", "content": "1, 2, 3,"}]
    reply = create(granite, messages=messages, stop_sequences=["6"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 4, 5, ", "stop_sequence", "6")


def test_errors_have_anthropics_shape(babbler):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095 maximum"):
        create(babbler, stream=True, messages=user(" a" * 5000))
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].type") as raised:
        create(babbler, messages=user([{"type": "image", "source": {}}]))
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_the_three_protocols_give_one_prompt_and_the_same_calls(granite):
    system, question = "Be brief.", "What is the weather in Oslo and in Lima?"
    function = {"name": WEATHER["name"], "description": WEATHER["description"], "parameters": CITY}
    messages = [{"role": "system", "content": system}, *user(question)]
    chat = granite.client.chat.completions.create(model="x", messages=messages, tools=[tool(**function)], temperature=0)
    response = granite.client.responses.create(
        model="x", instructions=system, input=question, tools=[{"type": "function", **function}], temperature=0
    )
    blocks = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", system)]
    message = create(
        granite,
        system=blocks,
        messages=user(question),
        tools=[WEATHER, {"type": "web_search_20250305", "name": "web_search"}],
    )
    arguments = [json.loads(call.function.arguments) for call in chat.choices[0].message.tool_calls]
    assert arguments == [json.loads(item.arguments) for item in response.output] == [b.input for b in message.content]
    assert chat.usage.prompt_tokens == response.usage.input_tokens
    assert chat.usage.prompt_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_deferred_tool_is_found_before_its_call(babbler, stream):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    tools = [search, {"name": "ring", "defer_loading": True}]
    reply = create(babbler, stream, messages=user("Go."), tools=tools, tool_choice={"type": "tool", "name": "ring"})
    asked, found, call = anthropic.types.Message.model_validate(reply.to_dict()).content
    assert (asked.input, found.content.tool_references[0].tool_name, call.name) == ({"pattern": "ring"}, "ring", "ring")


def test_the_models_list_and_the_request_id(babbler):
    (model,) = client_of(babbler).models.list()
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).max_input_tokens == 4096
    assert create(babbler, messages=user("Go."), max_tokens=1)._request_id.startswith("req_")


@pytest.mark.parametrize("stream", [False, True])
def test_no_tokens_fill_the_cache_and_a_full_context_has_its_own_reason(babbler, stream):
    messages = user(f" {'b' if stream else 'c'}" * 4050)
    warmed = create(babbler, stream, messages=messages, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    full = create(babbler, stream, messages=messages, max_tokens=200)
    assert full.stop_reason == "model_context_window_exceeded" and full.usage.cache_read_input_tokens > 4000
