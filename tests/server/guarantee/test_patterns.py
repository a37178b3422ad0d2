"""Regex, choice and grammar constraints, and the same requests through both mask engines."""

import re

import jsonschema
import pytest

from tests.servers import serving, strict_json, tool, user

pytestmark = pytest.mark.slow

BASE = {"messages": user("Go."), "max_tokens": 80}
CHOICES = ["yes", "yes, but", 'a "b" | (c)*', "né\n", "<tool_call>"]
ORDER = {
    "type": "object",
    "properties": {
        "size": {"enum": ["S", "M"]},
        "count": {"enum": ["one", "two"]},
        "gift": {"type": "boolean"},
    },
    "required": ["size", "count"],
}


@pytest.fixture(scope="module")
def outlines(random_model_folder):
    with serving(
        random_model_folder, "--grammar-engine", "outlines", "--on-conflict", "force", OMP_NUM_THREADS="1"
    ) as server:
        yield server


@pytest.fixture(params=["babbler", "outlines"])
def server(request):
    return request.getfixturevalue(request.param)


def texts(server, **fields):
    choices = server.post(BASE | {"n": 8, "seed": 0} | fields).json()["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


def test_regex(server):
    pattern = r"^\d{3}/[a-cé]+?\.$"
    for text in texts(server, structured_outputs={"regex": pattern.replace("+?", "{1,4}")}):
        assert re.fullmatch(pattern, text, re.ASCII)


def test_choice(server):
    assert set(texts(server, guided_choice=CHOICES, n=128, temperature=2)) == set(CHOICES)


def test_json_answers_and_calls(server):
    for text in texts(server, guided_json=ORDER):
        jsonschema.validate(strict_json(text), ORDER)
    request = BASE | {"tools": [tool("order", ORDER)], "tool_choice": "required", "parallel_tool_calls": False, "n": 8}
    for choice in server.post(request).json()["choices"]:
        jsonschema.validate(strict_json(choice["message"]["tool_calls"][0]["function"]["arguments"]), ORDER)


def test_the_engines_give_the_same_reply_where_their_languages_are_the_same(babbler, outlines):
    for fields in ({"guided_regex": "[a-z]{3,9} (on|off)"}, {"structured_outputs": {"choice": CHOICES}}):
        assert texts(babbler, **fields) == texts(outlines, **fields)


def test_the_check_covers_what_outlines_skips(outlines):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2, 3], "not": {"enum": [1, 3]}}}, "required": ["a"]}
    assert {strict_json(text)["a"] for text in texts(outlines, guided_json=schema)} == {2}


@pytest.mark.parametrize("grammar", ['root ::= "(" root ")" | "x"', 'start: "(" start ")" | "x"'], ids=["GBNF", "Lark"])
def test_grammar(babbler, outlines, grammar):
    for text in texts(babbler, structured_outputs={"grammar": grammar}):
        assert text == "(" * text.count(")") + "x" + ")" * text.count(")")
    assert "the llguidance engine can" in outlines.post(BASE | {"guided_grammar": grammar}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "a)|(b"}, "guided_regex"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs.grammar"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "a", "tools": [tool("f")]}, "guided_regex"),
    ],
)
def test_a_bad_constraint_is_refused(server, fields, param):
    reply = server.post(BASE | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
