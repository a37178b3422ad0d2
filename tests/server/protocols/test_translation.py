"""From bodies as clients write them to the internal request. No model is needed."""

import json
import random

import pytest

from chat_templates.request import Call, ContextOverflowError, Message, decode_arguments
from server.config.limits import Limits
from server.config.settings import ApiSettings
from server.http.errors import ApiError
from server.protocols.anthropic.messages_request import MessagesRequest
from server.protocols.anthropic.messages_translate import translate_messages
from server.protocols.common.request_reader import RequestReader
from server.protocols.common.tool_schema import find_schema
from server.protocols.common.truncation import truncated
from server.protocols.openai.chat_request import ChatRequest
from server.protocols.openai.chat_translate import translate_chat
from server.protocols.openai.responses_request import ResponsesRequest
from server.protocols.openai.responses_translate import translate_responses
from tests.servers import tool, user

SETTINGS = ApiSettings(("model",))
PROPERTIES = {"city": {"type": "string"}}
CITY = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
IMAGE_NOTE = "[image left out: this model reads only text]"


def parse(model, body):
    return RequestReader(Limits()).parse(json.dumps(body).encode(), model, "")


def chat(**body):
    return translate_chat(parse(ChatRequest, {"messages": user("Go.")} | body), SETTINGS)


def messages(**body):
    return translate_messages(parse(MessagesRequest, {"messages": user("Go.")} | body), SETTINGS)


def responses(**body):
    parsed = parse(ResponsesRequest, {"input": "Go."} | body)
    return translate_responses(parsed, parsed.input, None, SETTINGS)


def with_tools(*functions, **fields):
    return [
        chat(tools=[{"type": "function", "function": function} for function in functions], **fields),
        responses(tools=[{"type": "function", **function} for function in functions], **fields),
        messages(tools=functions, **fields),
    ]


@pytest.mark.parametrize(
    "fields",
    [
        *({key: CITY} for key in ("parameters", "input_schema", "inputSchema", "schema", "args_schema", "params")),
        *({key: CITY} for key in ("paramters", "Parameters", "parametres", "perameters", "arguments", "input_shema")),
        {"parameters": json.dumps(CITY)},
        {"parameters": {"type": "object", "properties": {}}, "inputSchema": CITY},
        {"parameters": None, "inputSchema": CITY, "outputSchema": {"type": "object", "properties": {"a": {}}}},
        {"parameters": {"type": "object", "properties": PROPERTIES}, "required": ["city"]},
        {"properties": PROPERTIES, "required": ["city"]},
        {**PROPERTIES, "required": ["city"], "cache_control": {"type": "ephemeral"}},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_a_misplaced_schema_is_read_in_every_protocol(fields):
    assert [made.request.tools[0].parameters for made in with_tools({"name": "f", **fields})] == [CITY] * 3
    found = find_schema(fields, "parameters")
    assert bool(found.notes) == (fields != {"parameters": CITY})


@pytest.mark.parametrize(
    "fields",
    [{"title": "A"}, {"annotations": {"readOnlyHint": True}}, {"output_schema": CITY}, {"allowed_callers": ["direct"]}],
)
def test_other_fields_are_not_taken_for_a_schema(fields):
    assert find_schema(fields, "parameters") == ({}, ())
    assert find_schema({"parameters": CITY, **fields}, "parameters") == (CITY, ())


def test_a_schema_beside_the_function_is_read_and_a_second_one_is_reported():
    assert chat(tools=[tool("f") | {"parameters": CITY}]).request.tools[0].parameters == CITY
    schema, (note,) = find_schema({"parameters": CITY, "input_schema": {"required": ["a"]}}, "parameters")
    assert (schema, note.keyword) == (CITY, "input_schema") and "not used" in note.message


@pytest.mark.parametrize("parameters", ["city: str", "7", [{"name": "city"}]])
def test_a_tool_without_a_readable_schema_is_masked_out_alone(parameters):
    for made in with_tools({"name": "bad", "parameters": parameters}, {"name": "good"}):
        assert [tool.name for tool in made.request.tools] == ["good"]
    with pytest.raises(ApiError, match="In 'bad', 'parameters' is not a JSON Schema"):
        chat(tools=[tool("bad", parameters), tool("good")], tool_choice=tool("bad"))


def test_a_list_of_named_parameters_is_read_as_properties():
    for made in with_tools({"name": "f", "parameters": [{"name": "city", "type": "string"}]}):
        assert made.request.tools[0].parameters == {"type": "object", "properties": PROPERTIES}


def test_a_tool_without_a_schema_takes_no_arguments_and_an_empty_schema_takes_any():
    for made in with_tools({"name": "a"}, {"name": "b", "parameters": None}, {"name": "c", "parameters": {}}):
        assert [tool.parameters.get("additionalProperties") for tool in made.request.tools] == [False, False, None]


def test_mcp_names_equal_copies_any_and_no_token_limit():
    function = {"name": "shed:seeds.order/v2".ljust(128, "x"), "parameters": CITY}
    for made in with_tools(function, function, tool_choice="any", max_tokens=-1, max_output_tokens=-1):
        assert [tool.name for tool in made.request.tools] == [function["name"]]
        assert (made.request.tool_choice.mode, made.generation.max_tokens) == ("required", None)
        assert "schema" not in made.params


def test_an_allowed_tool_counts_once():
    choice = {"type": "allowed_tools", "allowed_tools": {"tools": [tool("f")] * 3}}
    assert chat(tools=[tool("f")], tool_choice=choice).request.tool_choice.names == ("f",)


def test_the_grammar_compiler_alone_limits_the_number_of_choices():
    assert len(chat(guided_choice=list(map(str, range(10_001)))).request.answer.sources) == 10_001


def test_a_broken_file_is_refused_from_the_user_and_noted_in_a_result():
    content = [{"type": "file", "file": {"file_data": "data:text/plain;base64,a"}}]
    (result,) = chat(messages=[{"role": "tool", "tool_call_id": "1", "content": content}]).request.messages
    assert "left out" in result.content
    with pytest.raises(ApiError, match="not valid base64"):
        chat(messages=user(content))


def test_on_conflict_is_taken_by_every_protocol():
    assert [made.request.on_conflict for made in with_tools(on_conflict="error")] == ["error"] * 3
    assert [made.request.on_conflict for made in with_tools()] == [None] * 3
    with pytest.raises(ApiError, match="on_conflict"):
        chat(on_conflict="ignore")


def test_a_chat_history_with_names_reasoning_images_and_half_an_emoji():
    calls = [
        {"id": "1", "function": {"name": "note", "arguments": '{"text": "dry \\ud83c"}'}},
        {"id": "2", "type": "custom", "custom": {"name": "run", "input": "ls"}},
    ]
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Yes."},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "text", "text": "Noting."},
        {"type": "tool_use", "id": "1", "name": "note", "input": {}},
    ]
    history = [
        {"role": "user", "name": "Ines", "content": "Go."},
        {"role": "assistant", "content": parts, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url", "image_url": {"url": "x"}}]},
        {"role": "tool", "tool_call_id": "2", "content": {"files": 2}},
    ]
    asked, answered, *results = chat(messages=history).request.messages
    assert (asked.name, answered.content, answered.reasoning) == ("Ines", "Noting.", "Hm.\nYes.")
    assert [decode_arguments(call.arguments) for call in answered.calls] == [{"text": "dry �"}, {"input": "ls"}]
    assert [result.content for result in results] == [IMAGE_NOTE, '{"files": 2}']


def test_anthropics_documents_and_server_tools():
    text = {"type": "text", "text": "Snow"}
    document = {"type": "document", "title": "A", "source": {"type": "text", "data": "Rain"}}
    found = {"type": "search_result", "title": "B", "source": "C", "content": [text]}
    page = {"type": "web_search_result", "title": "D", "url": "E", "encrypted_content": "xx"}
    answer = [
        {"type": "server_tool_use", "id": "0", "name": "tool_search_tool_bm25", "input": {}},
        {"type": "tool_search_tool_result", "tool_use_id": "0", "content": {"tool_references": []}},
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [page]},
        text,
    ]
    history = [*user([document, found]), {"role": "assistant", "content": answer}, *user("And?")]
    assert messages(messages=history).request.messages == (
        Message("user", "A\nRain\nB\nC\nSnow"),
        Message("assistant", calls=(Call("1", "web_search", '{"query": "q"}'),)),
        Message("tool", "D\nE", call_id="1"),
        Message("assistant", "Snow"),
        Message("user", "And?"),
    )
    with pytest.raises(ApiError, match="reads only text"):
        messages(messages=user([{"type": "document", "source": {"type": "base64", "data": "AA=="}}]))


def test_anthropics_tool_changes():
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "c"}}},
    ]
    history = [*user("Go."), {"role": "system", "content": changes}]
    request = messages(tools=[{"name": "a"}, {"name": "b"}], messages=history).request
    assert ([tool.name for tool in request.tools], request.messages) == (["b", "c"], (Message("user", "Go."),))


def test_items_change_the_tools_and_the_settings():
    def after(*items):
        tools = [{"name": "a"}, {"type": "namespace", "name": "n", "tools": [{"name": "b"}]}]
        return responses(input=[*user("Go."), *items], tools=tools).request

    def names(*items):
        return [tool.name for tool in after(*items).tools]

    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    group = {"type": "namespace", "name": "n"}
    assert names({"type": "additional_tools", "role": "developer", "tools": [{"name": "c"}]}) == ["a", "n__b", "c"]
    assert names(update(remove=[group], add=[{"definition": {"name": "c"}}])) == ["a", "c"]
    assert names(update(replace=[]), update(add=[{"reference": group}])) == ["n__b"]
    with pytest.raises(ApiError, match="not declared"):
        names(update(remove=[{"type": "function", "name": "z"}]))
    text = {"format": {"type": "json_schema", "schema": CITY}}
    changed = after({"type": "configuration_update", "reasoning": {"effort": "none"}, "text": text}, update())
    assert (changed.reasoning_effort, changed.answer.schema, len(changed.messages)) == ("none", CITY, 1)


def test_namespaces_cannot_multiply_a_small_body():
    group = {"type": "namespace", "name": "n", "tools": [{"name": f"f{number}"} for number in range(1000)]}
    with pytest.raises(ApiError, match="descriptions are too long"):
        responses(tools=[group | {"description": "x" * 20_000}])
    update = {"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "n"}] * 30}}
    with pytest.raises(ApiError, match="more than 20000 tools"):
        responses(tools=[group], input=[*user("Go."), update])


def test_a_clients_own_search_hides_deferred_tools_until_it_finds_them():
    deferred = {"type": "function", "name": "a", "defer_loading": True}
    tools = [{"type": "tool_search", "execution": "client", "parameters": CITY}, deferred]
    assert [tool.name for tool in responses(tools=tools).request.tools] == ["tool_search"]
    search = [
        {"type": "tool_search_call", "execution": "client", "call_id": "1", "arguments": {"city": "x"}},
        {"type": "tool_search_output", "execution": "client", "call_id": "1", "tools": [deferred]},
    ]
    request = responses(tools=tools, input=[*user("Go."), *search]).request
    assert [tool.name for tool in request.tools] == ["tool_search", "a"]
    assert [message.role for message in request.messages] == ["user", "assistant", "tool"]


def test_known_tools_are_parsed_once_for_each_key_and_the_rest_afresh():
    reader = RequestReader(Limits())

    def read(scope, **changes):
        body = {"messages": user("Go."), "tools": [tool("f", CITY)]} | changes
        return reader.parse(json.dumps(body).encode(), ChatRequest, scope)

    first, second = read("a"), read("a", messages=user("Stop."))
    assert second.tools is first.tools is not read("b").tools
    assert second == read("c", messages=user("Stop."))
    assert read("a", tools=[tool("g")]).tools[0].client_tool.name == "g"
    assert read("a", messages=user("\ud83c")).messages[0].content == "�"
    with pytest.raises(ApiError, match="temperature"):
        read("a", temperature=9)


def test_known_tools_count_with_the_descriptions_that_a_namespace_repeats():
    group = {"type": "namespace", "name": "n", "tools": [{"name": f"f{number}"} for number in range(500)]}
    for length, is_kept in ((100, True), (10_000, False)):
        reader, body = RequestReader(Limits()), json.dumps({"tools": [group | {"description": "x" * length}]})
        first, second = (reader.parse(body.encode(), ResponsesRequest, "") for _ in range(2))
        assert (first.tools is second.tools) == is_kept


def test_truncation_keeps_instructions_the_question_and_whole_turns():
    rng = random.Random(0)
    for _ in range(200):
        history = [Message("system", "Rules.")]
        for turn in range(rng.randint(1, 5)):
            history.append(Message("user", f"{turn}" * rng.randint(1, 200)))
            question = history[-1]
            for call_id in (f"{turn}.{step}" for step in range(rng.randint(0, 3))):
                history.append(Message("assistant", calls=(Call(call_id, "f", "{}"),)))
                history.append(Message("tool", "x" * rng.randint(1, 200), call_id=call_id))
        kept = truncated(tuple(history), ContextOverflowError(rng.randint(100, 900), 100))
        assert kept[0] == history[0] and kept[1].role == "user" and kept[-1] == history[-1] and question in kept
        assert [call.id for m in kept for call in m.calls] == [m.call_id for m in kept if m.role == "tool"]
        assert len(kept) < len(history) or len(history) <= 4
