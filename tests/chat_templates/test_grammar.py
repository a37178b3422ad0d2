"""What the grammar compiler caches, masks out and refuses."""

import json
import random
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.hermes import HERMES
from chat_templates.grammar.catalog import MAX_NOTES
from chat_templates.grammar.turn import GrammarCompiler
from chat_templates.request import JsonAnswer, PatternAnswer, RequestError, Tool, ToolChoice, TurnRequest
from decoding.constraints.constraint import GrammarError
from decoding.constraints.cost import schema_cost
from decoding.constraints.engines import writer_factory
from decoding.constraints.worker import Worker

MCP_TOOLS = Path(__file__).parents[3] / "shared/data/schemas/mcp-tools.jsonl"


def tool(name, **properties):
    return Tool(name, parameters={"type": "object", "properties": properties})


def chain(length, num_brackets=0):
    rules = [f'r{i}: {"(" * num_brackets}"a" r{i + 1}{")" * num_brackets}' for i in range(length)]
    return "\n".join(["start: r0", *rules, f'r{length}: "b"'])


def pattern(kind, *sources):
    return TurnRequest((), answer=PatternAnswer(kind, sources))


def new_compiler(vocabulary, engine="llguidance"):
    return GrammarCompiler(BoundFormat(HERMES, vocabulary), writer_factory(engine, vocabulary))


@pytest.fixture
def compiler(vocabulary):
    return new_compiler(vocabulary)


def test_each_schema_compiles_once_for_each_key(compiler):
    request = TurnRequest((), (tool("a", x={"type": "integer"}), tool("b")))
    schema = compiler.compile(request, None, "key").tool_schemas["a"]
    required = replace(request, tool_choice=ToolChoice("required", ("a",)))
    longer = replace(request, tools=(tool("c"), tool("a", x={"type": "integer"})))
    assert compiler.compile(required, None, "key").tool_schemas == {"a": schema}
    assert compiler.compile(longer, None, "key").tool_schemas["a"] is schema
    assert compiler.compile(request, None, "other key").tool_schemas["a"] is not schema


def test_ordinary_constraints_start_no_process(compiler, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    requests = [pattern("regex", r"\d{3}-[a-z]+"), pattern("choice", *map(str, range(3_000)))]
    requests.append(TurnRequest((), (tool("a", x={"pattern": "^[a-z]{1,64}$"}),), answer=JsonAnswer()))
    for line in MCP_TOOLS.read_text().splitlines() if MCP_TOOLS.exists() else ():
        tools = [listed.get("function", listed) for listed in json.loads(line)["tools"]]
        requests.append(TurnRequest((), tuple(Tool(t["name"], parameters=t["parameters"]) for t in tools)))
    assert not any(compiler.compile(request, None).spec.is_costly for request in requests)


@pytest.mark.slow
def test_a_small_schema_that_multiplies_out_goes_to_the_worker(compiler):
    unions = [{"anyOf": [{"required": [f"{side}{i}"]} for side in "ab"]} for i in range(12)]
    schema = {"type": "object", "allOf": unions, "not": {"anyOf": [{"allOf": unions, "required": ["c"]}]}}
    assert schema_cost(schema).is_cheap
    assert compiler.compile(TurnRequest((), answer=JsonAnswer(schema)), None).spec.is_costly


def test_a_tool_with_no_plain_meaning_is_masked_out_alone_and_reported(compiler, caplog):
    sloppy = tool("fs/read:v1.2", a={"type": "str"}, b={"type": "integer", "minimum": 2, "maximum": 1})
    request = TurnRequest((), (sloppy, tool("odd", a={"type": "vegetable"})), ToolChoice("required"))
    grammar = compiler.compile(request, None)
    assert list(grammar.tool_schemas) == [sloppy.name]
    assert [(note.tool, note.action) for note in grammar.schema_notes] == [
        ("odd", "masked_out"),
        (sloppy.name, "masked_out"),
        (sloppy.name, "reread"),
    ]
    assert (grammar.schema_notes[0].path, grammar.schema_notes[0].keyword) == ("/properties/a", "type")
    assert "'odd'" in caplog.text and "vegetable" not in caplog.text
    with pytest.raises(RequestError, match=r"'odd'.*vegetable") as refusal:
        compiler.compile(replace(request, tool_choice=ToolChoice("required", ("odd",))), None)
    assert refusal.value.index == 1


def test_notes_are_bounded_and_keep_the_masked_out_tools(compiler):
    sloppy = tool("sloppy", **{f"p{i}": {"type": "str"} for i in range(2 * MAX_NOTES)})
    notes = compiler.compile(TurnRequest((), (sloppy, tool("odd", a={"type": "vegetable"}))), None).schema_notes
    assert (len(notes), notes[0].tool) == (MAX_NOTES, "odd")


JSON_CHAIN = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(5_000)} | {"d5000": {}}
GBNF_CHAIN = "".join(f'r{i} ::= "a" r{i + 1} | root\n' for i in range(3_000)) + 'r3000 ::= "b"\nroot ::= "c" r0'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (pattern("grammar", chain(3_000)), "nest too deeply"),
        (pattern("grammar", chain(200, 25)), "nest too deeply"),
        (pattern("grammar", GBNF_CHAIN), "nest too deeply"),
        (pattern("grammar", f"start: %json {json.dumps({'$ref': '#/$defs/d0', '$defs': JSON_CHAIN})}"), "too deeply"),
        (TurnRequest((), (Tool("f", input_grammar=chain(3_000)),)), "'f'.*nest too deeply"),
        (TurnRequest((), (tool("f", a={"pattern": "(" * 10 + "a" + "){10}" * 10}),)), "'f' is past a limit"),
        (pattern("regex", "a?" * 50_000), "more than|within"),
        (pattern("regex", "a" * 1_000_001), "1,000,000 characters"),
    ],
)
def test_a_harmful_constraint_is_refused_with_its_cause(compiler, request_, cause):
    with pytest.raises(RequestError, match=cause):
        compiler.compile(request_, None)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["llguidance", "outlines"])
def test_ten_thousand_choices(vocabulary, engine):
    choices = [f"item number {i * 7919}" for i in range(10_000)]
    matcher = new_compiler(vocabulary, engine).compile(pattern("choice", *choices), None).matcher
    matcher.consume(vocabulary.encode(choices[-1]))
    assert matcher.is_finished


@pytest.mark.slow
def test_a_long_forced_run_is_bounded_even_if_the_grammar_asks_otherwise(compiler, vocabulary):
    regex = compiler.compile(pattern("regex", "x[0-9]{3}|y(a{1000}){1000}"), None).matcher
    grammar = compiler.compile(pattern("grammar", '%llguidance {"no_forcing": false}\nstart: /ya{200000}/'), None)
    for matcher in (regex.copy(), grammar.matcher):
        matcher.consume(vocabulary.encode("y"))
        assert 0 < len(matcher.jump_forward()) < 50
    regex.consume(vocabulary.encode("x123"))
    assert regex.is_finished


@pytest.mark.slow
def test_the_check_of_a_custom_tool_is_bounded(compiler):
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    custom = Tool("f", parameters=parameters, input_grammar='start: s\ns: s s | "a"')
    schema = compiler.compile(TurnRequest((), (custom,)), None).tool_schemas["f"]
    assert schema.check(b'{"input": "aaa"}') is None
    assert schema.check(b'{"input": "aab"}').span == (13, 14)
    assert schema.check(b'{"input": ""}').keyword == "grammar"
    with pytest.raises(GrammarError):
        schema.check(json.dumps({"input": "a" * 100_000}).encode())


@pytest.mark.slow
def test_a_custom_tool_with_a_finite_grammar_takes_exactly_its_texts(compiler):
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    texts = ["2 + 3", "x" * 16]
    custom = Tool("f", parameters=parameters, input_grammar=f"start: {' | '.join(map(json.dumps, texts))}")
    schema = compiler.compile(TurnRequest((), (custom,)), None).tool_schemas["f"]
    for text in texts:
        assert schema.check(json.dumps({"input": text}).encode()) is None
        for wrong in (text[:-1], text + "x"):
            assert schema.check(json.dumps({"input": wrong}).encode()).keyword == "grammar"


REGEX_PARTS = r"a b é 1 . \d \w \b \ / \/ ( ) ( ) (?: (?i) (?x) (?=a) [ ] [a-c] [^a] | * + ? {2} {1,3} {3,1} { ^ $ \1 #"
LARK_PARTS = r'"a" "" "\x" /b+/ /(/ x X start ( ) | * ? {2} ~ & } %lark{ %json{} %ignore <[5]> <a> [lazy] :: "a".."c"'
GBNF_PARTS = r'"a" "" "\x" [a-c] [^ ] x root ( ) | * + ? {2} {3,1} . ::= #'


def write_fuzzed(writer, kind, rng):
    if kind == "regex":
        return writer.regex("".join(rng.choices([*REGEX_PARTS.split(), "\n", " "], k=rng.randint(1, 5))))
    root, sign, parts = rng.choice([("start", ":", LARK_PARTS), ("root", " ::=", GBNF_PARTS)])
    bodies = [" ".join(rng.choices(parts.split(), k=rng.randint(1, 3))) for _ in range(2)]
    return writer.context_free(f"{root}{sign} {bodies[0]}\nx{sign} {rng.choice([bodies[1], *['[x]'] * 3])}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "kind", "num_cases"),
    [("llguidance", "regex", 100), ("llguidance", "grammar", 60), ("outlines", "regex", 10)],
)
def test_fuzzed_constraints_compile_or_raise_a_grammar_error(vocabulary, engine, kind, num_cases):
    rng, num_compiled = random.Random(0), 0
    for _ in range(num_cases // 10):
        with Worker() as worker:
            for _ in range(10):
                writer = writer_factory(engine, vocabulary)(worker)
                try:
                    matcher = writer.compile(write_fuzzed(writer, kind, rng))
                    matcher.jump_forward()
                    matcher.mask()
                    num_compiled += 1
                except GrammarError as error:
                    assert re.search(r"\w", str(error))
    assert num_cases // 20 < num_compiled < num_cases
