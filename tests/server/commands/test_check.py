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
        [OPENAI],
        {"model": "m", "messages": [], "tools": [OPENAI]},
        [LABEL | {"input_schema": SCHEMA}],
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [LABEL | {"inputSchema": SCHEMA}]}},
        SCHEMA | {"title": "pick"},
        json.dumps([OPENAI], indent=2).replace("\n", "\r\n").encode("utf-16"),
        json.dumps(OPENAI).encode("utf-8-sig") + b"\n",
    ],
    ids=["OpenAI", "request", "Anthropic", "MCP", "schema", "PowerShell", "JSON Lines"],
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
            LABEL | {"name": "typo\x1b", "parameters": {"properties": {"a": {"type": "text"}}}},
            LABEL | {"name": "never", "parameters": {"properties": {"a": impossible}, "required": ["a"]}},
            LABEL | {"name": "partly", "parameters": {"properties": {"a": impossible}}},
        ],
    )
    assert (run.returncode, run.stdout.endswith("5 checked, 4 wrong\n")) == (1, True)
    for finding in ("no description", "typo\\x1b", "at #/properties/a/type", "never called", "fits #/properties/a,"):
        assert finding in run.stdout


def test_a_file_that_is_not_json_gets_one_line(tmp_path):
    run = check(tmp_path, b'[{"name": "a",}]')
    assert (run.returncode, run.stderr.count("\n"), "line 1 column 1" in run.stderr) == (1, 1, True)
