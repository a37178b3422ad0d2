"""The `tooljig check` command."""

import json
import subprocess

import pytest

from tests.servers import COMMAND

SCHEMA = {
    "type": "object",
    "properties": {"ids": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}},
    "required": ["ids"],
}
LABEL = {"name": "pick", "description": "Pick some."}
OPENAI = {"type": "function", "function": LABEL | {"parameters": SCHEMA}}
REPORT = "pick\n  mask:  items, properties, required, type\n  check: uniqueItems at #/properties/ids\n"


def check(tmp_path, data):
    (path := tmp_path / "tools.json").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return subprocess.run([COMMAND, "check", path], capture_output=True, text=True)


@pytest.mark.parametrize(
    "data",
    [
        [OPENAI, OPENAI],
        {"model": "m", "messages": [], "tools": [OPENAI]},
        [{"type": "function", "function": LABEL, "parameters": SCHEMA}],
        [LABEL | {"input_schema": SCHEMA}],
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [LABEL | {"inputSchema": SCHEMA}]}},
        SCHEMA | {"title": "pick"},
        json.dumps([OPENAI], indent=2).replace("\n", "\r\n").encode("utf-16"),
        json.dumps(OPENAI).encode("utf-8-sig") + b"\n",
    ],
    ids=["OpenAI", "request", "beside", "Anthropic", "MCP", "schema", "PowerShell", "JSON Lines"],
)
def test_each_form_gives_the_same_report(tmp_path, data):
    run = check(tmp_path, data)
    assert (run.returncode, run.stdout) == (0, f"{REPORT}\n1 checked, 0 wrong\n")


def test_wrong_tools_are_named_and_fail_the_command(tmp_path):
    impossible = {"type": "integer", "enum": ["x"]}
    run = check(
        tmp_path,
        [
            OPENAI,
            {"name": "mute", "parameters": SCHEMA},
            LABEL | {"name": "typo\x1b", "parameters": {"properties": {"a": {"type": "vegetable"}}}},
            LABEL | {"name": "never", "parameters": {"properties": {"a": impossible}, "required": ["a"]}},
            LABEL | {"name": "partly", "parameters": {"properties": {"a": impossible}}},
        ],
    )
    assert (run.returncode, run.stdout.endswith("5 checked, 4 wrong\n")) == (1, True)
    for finding in ("no description", "typo\\x1b", "at #/properties/a/type", "never called", "fits #/properties/a,"):
        assert finding in run.stdout


def test_loose_misplaced_and_misspelt_schemas_are_reported(tmp_path):
    text = {"type": "string"}
    definitions = {
        "reread at #/properties/a/type": {"parameters": {"properties": {"a": {"type": "STRING"}}}},
        "reread at #/properties:": {"parameters": {"city": text}},
        "'input_schema' was read as 'parameters'": {"input_schema": SCHEMA},
        "'paramters' was read as 'parameters'": {"paramters": SCHEMA},
        "'requierd' at #: did you mean 'required'": {"parameters": {"properties": {"a": text}, "requierd": ["a"]}},
        "did you mean 'maxLength'": {"parameters": {"properties": {"a": text | {"maxlength": 3}}}},
        "did you mean 'date-time'": {"parameters": {"properties": {"a": text | {"format": "datetime"}}}},
        "did you mean 'user_id'": {"parameters": {"properties": {"user_id": text}, "required": ["userId"]}},
    }
    deliberate = text | {"example": "a", "x-type": 1, "format": "uuid4", "enumNames": []}
    functions = [*definitions.values(), {"parameters": {"properties": {"maxlength": deliberate}, "required": ["b"]}}]
    tools = [{"type": "function", "function": LABEL | f | {"name": f"mcp:a.b/{i}"}} for i, f in enumerate(functions)]
    run = check(tmp_path, tools)
    assert (run.returncode, run.stdout.endswith("9 checked, 8 wrong\n")) == (1, True)
    assert [finding for finding in definitions if finding not in run.stdout] == []


def test_hostile_tools_are_reported_and_the_others_still_checked(tmp_path):
    deep = json.loads('{"items": ' * 800 + "{}" + "}" * 800)
    schemas = [{"pattern": "(" * 10 + "a" + "){10}" * 10}, deep, {"const": float("nan")}, {"title": "\ud800"}, 7]
    tools = [LABEL | {"name": f"t{i}", "parameters": schema} for i, schema in enumerate(schemas)]
    run = check(tmp_path, [*tools, {"name": deep, "schema": None}, {"name": "n", "schema": [1]}, OPENAI])
    assert (run.returncode, run.stderr, run.stdout.endswith(f"{REPORT}\n8 checked, 7 wrong\n")) == (1, "", True)


def test_a_file_that_is_not_json_gets_one_line(tmp_path):
    run = check(tmp_path, b'[{"name": "a",}]')
    assert (run.returncode, run.stderr.count("\n"), "line 1 column 1" in run.stderr) == (1, 1, True)
