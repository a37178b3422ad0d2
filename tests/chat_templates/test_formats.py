"""Each call format: what its models write passes the masks and parses back, and what passes the masks is valid."""

import functools
import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from chat_templates.events import CallArguments, CallStart, Text
from chat_templates.formats import FORMATS
from chat_templates.grammar.turn import GrammarCompiler
from chat_templates.prompt.template import ChatTemplate
from chat_templates.reply.check_error import CheckError
from chat_templates.reply.parser import TurnParser
from chat_templates.request import JsonAnswer, Message, Tool, ToolChoice, TurnRequest
from decoding.constraints.engines import writer_factory
from tests.chat_templates.replay import play
from tests.decoding.constraints.schema.generate import random_tool_schema
from tests.servers import strict_json

PROPERTIES = {
    "from": {"type": "string"},
    "zip-code": {"type": "string", "pattern": "^[0-9]+$"},
    "path": {"type": "string", "pattern": "^[A-Z]:.*'$"},
    "n": {"type": "integer", "multipleOf": 7},
    "is on": {"type": "boolean"},
    "maybe": {"type": ["string", "null"], "minLength": 6},
    "unit": {"enum": ["true", "it's", 2]},
    "items": {"type": "array", "items": {"type": "object"}, "uniqueItems": True},
}
TRICKY = {
    "from": ' "Tromsø" 🌱 it\'s ) ] } \\ </parameter> <tool_call>\n',
    "zip-code": "1234",
    "path": "C:\\\"x'",
    "n": 700,
    "is on": True,
    "maybe": None,
    "unit": "true",
    "items": [{"a": [None, False, 1.5]}, {}],
}
TOOLS = (
    Tool("go", parameters={"properties": PROPERTIES}),
    Tool("go-on"),
    Tool("map", parameters={"additionalProperties": True}),
)
AUTO = TurnRequest((Message("user", "Go."),), TOOLS)
REQUIRED = replace(AUTO, tool_choice=ToolChoice("required"))
PERSON = replace(AUTO, answer=JsonAnswer({"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}))
FORMS = [pytest.param(f.name, form, id=f"{f.name}-{i}") for f in FORMATS.values() for i, form in enumerate(f.forms)]


@pytest.fixture(scope="module")
def speaking(tokenizer, vocabulary):
    return functools.cache(lambda name: (tokenizer, vocabulary, ChatTemplate(tokenizer, vocabulary, 8192, name)))


def called(name, arguments):
    return [CallStart(name), CallArguments(json.dumps(arguments, ensure_ascii=False))]


def marked(text):
    """Marks the tags of the envelope, which the model writes as tokens."""
    return (
        text.replace("<tool_call>", "«<tool_call>»")
        .replace("</tool_call>", "«</tool_call>»")
        .replace("> «<tool_call>»", "> <tool_call>")
    )


@pytest.mark.parametrize(("name", "form"), FORMS)
@pytest.mark.parametrize("request_", [AUTO, REQUIRED, PERSON, replace(AUTO, streams_arguments=True)])
def test_written_calls_pass_the_masks_and_parse_back(speaking, name, form, request_):
    calls = [("go", TRICKY), ("go-on", {}), ("map", {"a b": "x", "c": [1]})]
    lead = "Sure [1] {x}." * (request_.tool_choice.mode == "auto" and request_.answer is None)
    expected = [Text(lead)] * bool(lead) + [event for call in calls for event in called(*call)]
    for seed in range(3):
        assert play(speaking(name), request_, lead + marked(form.write(calls)), seed) == expected


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_wrong_calls_are_masked(speaking, name, form):
    single = replace(AUTO, tool_choice=ToolChoice(is_parallel=False))
    for arguments in ({"n": 8}, {"zip-code": "12a"}, {"invented": 1}, {"is on": "yes"}, {"maybe": "short"}):
        assert play(speaking(name), AUTO, marked(form.write([("go", arguments)]))) is None
    assert play(speaking(name), single, marked(form.write([("go", {})] * 2))) is None
    assert (
        play(
            speaking(name),
            replace(AUTO, tool_choice=ToolChoice("required", ("map",))),
            marked(form.write([("go", {})])),
        )
        is None
    )


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_a_failed_check_points_at_the_value_as_the_model_wrote_it(speaking, name, form):
    reply = marked(form.write([("go", {"is on": True, "items": [{"é": 1}, {"é": 1}]})]))
    with pytest.raises(CheckError, match="uniqueItems") as raised:
        play(speaking(name), AUTO, reply)
    text = reply.replace("«", "").replace("»", "").encode()
    assert raised.value.span == (start := text.rindex('{"é'.encode()), start + 9)


@pytest.mark.parametrize(
    ("name", "request_", "reply", "events"),
    [
        ("llama3", AUTO, '{"name": "Ada", "age": 3}', [Text('{"name": "Ada", "age": 3}')]),
        (
            "llama3",
            AUTO,
            '{"name": "gone"} {"name": "go", "parameters": {}}',
            [Text('{"name": "gone"}'), *called("go", {})],
        ),
        ("llama3", AUTO, '{"name": "go', [Text('{"name": "go')]),
        *[
            ("llama3", request, text, [Text(text)])
            for request in (AUTO, PERSON, replace(AUTO, answer=JsonAnswer()))
            for text in ('{"name": "go", "age": 3}', '{"name": "go"}')
        ],
        ("llama3", AUTO, '{"name":"go","parameter":1}', [Text('{"name":"go","parameter":1}')]),
        *[
            ("llama3", request, text, called("go", {}))
            for request in (AUTO, REQUIRED, PERSON, replace(AUTO, answer=JsonAnswer()))
            for text in (
                '{"name":"go","parameters":{}}',
                '{"name":"go", "arguments": {}}',
                '{"type":"function","name":"go","parameters":{}}',
                '{ "name": "go", "parameters": {} }',
                '<|python_tag|>{"name":"go","parameters": {}}',
            )
        ],
        ("llama3", AUTO, '{"name":"go","parameters":{"n": 8}}', None),
        ("llama3", PERSON, '{"name": "Ada", "age": 3}', [Text('{"name": "Ada", "age": 3}')]),
        ("llama3", AUTO, '{"name": "go", "parameters": {}}; {"name": "go", "arguments": {}}', called("go", {}) * 2),
        ("llama3", REQUIRED, '{"name": "go", "parameters": {}}; {"name": "go", "arguments": {}}', called("go", {}) * 2),
        (
            "llama3",
            AUTO,
            "<|python_tag|>" + json.dumps({"type": "function", "name": "map", "parameters": {"a": [1]}}, indent=4),
            [CallStart("map"), CallArguments('{\n        "a": [\n            1\n        ]\n    }')],
        ),
        ("llama3", AUTO, "<|python_tag|>import os", None),
        ("pythonic", AUTO, "[go] [[gone(1)]", [Text("[go] [[gone(1)]")]),
        ("pythonic", AUTO, "[[go(n=7)]", [Text("["), *called("go", {"n": 7})]),
        (
            "pythonic",
            AUTO,
            """[go(from='a "b" it\\'s', unit='it\\'s')]""",
            called("go", {"from": 'a "b" it\'s', "unit": "it's"}),
        ),
        ("pythonic", AUTO, "[go(items=[{'a': true}])]", called("go", {"items": [{"a": True}]})),
        ("pythonic", replace(AUTO, answer=JsonAnswer({"type": "array"})), "[1]", [Text("[1]")]),
        ("hermes-array", AUTO, "«<tool_call>»[]«</tool_call>»No.", [Text("No.")]),
        ("hermes-array", REQUIRED, "«<tool_call>»[]«</tool_call>»", None),
        (
            "mistral",
            AUTO,
            "[TOOL_CALLS]go[CALL_ID]abc123XYZ[ARGS]{}[TOOL_CALLS]go-on[ARGS]{}",
            called("go", {}) + called("go-on", {}),
        ),
        ("mistral", AUTO, '[TOOL_CALLS][{"name": "go", "arguments": {}, "id": "abc123XYZ"}]', called("go", {})),
    ],
)
def test_replies_as_models_write_them(speaking, name, request_, reply, events):
    for seed in range(4):
        assert play(speaking(name), request_, reply, seed) == events


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("from", "7", "7"),
        ("from", "null", "null"),
        ("from", "", ""),
        ("from", "\nx\n", "\nx\n"),
        ("from", '{"a": 1e999}', '{"a": 1e999}'),
        ("maybe", "None", None),
        ("maybe", "1234567", "1234567"),
        ("is on", "False", False),
        ("unit", "2", 2),
    ],
)
def test_xml_values_take_their_type_from_the_schema(speaking, key, text, value):
    reply = f"«<tool_call>»\n<function=go>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n«</tool_call>»"
    assert play(speaking("qwen-xml"), AUTO, reply) == called("go", {key: value})


@pytest.mark.parametrize("name", ["qwen-xml", "pythonic"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        *(({"type": "string", "maxLength": length}, "A sentence, as any.") for length in (64, 255, 65535)),
        ({"type": "string", "minLength": 300}, "word " * 60),
        ({"type": "string", "pattern": r"^[\s\S]{1,500}$"}, "A sentence."),
        ({"type": "string", "pattern": r"^A[\s\S]{1,500}!$"}, "A sentence!"),
        ({"type": "string", "format": "email"}, "ada@example.org"),
        ({"anyOf": [{"type": "string", "maxLength": 5}, {"type": "array"}]}, [1, 2, 3, 4]),
        ({"anyOf": [{"type": "string", "pattern": r"^\S+$"}, {"type": "array"}]}, ["a", "b"]),
    ],
)
def test_other_notations_take_what_json_takes(speaking, name, schema, value):
    request = replace(AUTO, tools=(Tool("f", parameters={"properties": {"año": schema}}),))
    reply = marked(FORMATS[name].forms[0].write([("f", {"año": value})]))
    assert '"año"' not in reply and play(speaking(name), request, reply) == called("f", {"año": value})


def test_xml_values_in_a_union_of_objects_and_on_no_line(speaking):
    def branch(kind, **types):
        return {"properties": {"k": {"const": kind}} | {k: {"type": t} for k, t in types.items()}, "required": ["k"]}

    branches = [branch("a", n="integer", m="integer", z="string"), branch("b", n="string", m="string", z="integer")]
    request = replace(AUTO, tools=(Tool("f", parameters={"oneOf": branches}),))
    for arguments in ({"k": "b", "z": 3, "n": "1", "m": "2"}, {"k": "b", "n": "", "m": "x"}):
        reply = marked(FORMATS["qwen-xml"].forms[0].write([("f", arguments)])).replace("\n\n", "\n")
        assert play(speaking("qwen-xml"), request, reply) == called("f", arguments)


@pytest.mark.parametrize("name", FORMATS)
def test_any_walk_through_the_masks_gives_valid_calls(speaking, name):
    _, vocabulary, template = speaking(name)
    compiler, num_calls = GrammarCompiler(template.calls, writer_factory("llguidance", vocabulary)), 0
    for seed in range(40):
        rng = random.Random(seed)
        schemas = {f"tool_{index}": random_tool_schema(rng) for index in range(2)}
        request = replace(REQUIRED, tools=tuple(Tool(n, None, s, rng.random() < 0.3) for n, s in schemas.items()))
        grammar = compiler.compile(request, None)
        matcher, events = grammar.matcher.copy(), []
        parser = TurnParser(request, grammar, None, template.calls, vocabulary)
        for _ in range(200):
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little"))
            if (token_id := int(rng.choice(allowed))) in vocabulary.end_ids:
                break
            matcher.consume([token_id])
            events += parser.feed(token_id)
        for start, arguments in zip(events[::2], events[1::2], strict=True):
            jsonschema.validate(strict_json(arguments.text), schemas[start.name])
            num_calls += 1
    assert num_calls >= 40
