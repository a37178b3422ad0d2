"""Runs `tooljig check`: how each tool in a file would be enforced, with no model loaded."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from chat_templates.request import TOOL_NAME_PATTERN
from decoding.constraints.schema import Schema, SchemaError
from server.commands.tool_files import FoundTool, read_tools
from server.errors import StartError


def check(file: str) -> int:
    """Returns the exit status: 1 if any tool is wrong."""
    try:
        tools = read_tools(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartError(f"cannot read {file}: {error}") from None
    if not tools:
        raise StartError(f"{file} has no tools")
    names = Counter(str(tool.name) for tool in tools if not tool.is_bare)
    num_wrong = 0
    for tool in tools:
        findings = [*_label_findings(tool, names[str(tool.name)]), *_schema_findings(tool)]
        num_wrong += any(kind == "wrong" for kind, _ in findings)
        print(_printable(str(tool.name)))
        for kind, text in findings:
            print(f"  {kind + ':':6} {_printable(text)}")
    print(f"\n{len(tools)} checked, {num_wrong} wrong")
    return 1 if num_wrong else 0


def _label_findings(tool: FoundTool, num_with_same_name: int) -> Iterator[tuple[str, str]]:
    if tool.is_bare:
        return
    if not (isinstance(tool.name, str) and re.fullmatch(TOOL_NAME_PATTERN, tool.name)):
        yield "wrong", "a name is 1 to 64 letters, digits, '_' or '-'"
    elif num_with_same_name > 1:
        yield "wrong", "another tool has the same name"
    if not (isinstance(tool.description, str) and tool.description.strip()):
        yield "wrong", "no description: the model has only the name to go by"


def _schema_findings(tool: FoundTool) -> Iterator[tuple[str, str]]:
    try:
        schema = Schema(tool.schema, arguments=not tool.is_bare)
    except SchemaError as error:
        yield "wrong", f"malformed: {error}"
        return
    if not schema.is_satisfiable:
        yield "wrong", "unsatisfiable: no value fits, so the tool is never called"
        return
    if tool.is_bare and tool.schema and not schema.keywords:
        yield "wrong", "neither a tool nor a schema: it has no keyword that constrains a value"
        return
    checked = {(note.path, note.keyword) for note in schema.notes if note.kind == "checked"}
    yield "mask", ", ".join(sorted({keyword for _, keyword in schema.keywords - checked})) or "no constraints"
    for note in schema.notes:
        if note.kind == "checked":
            yield "check", f"{note.keyword} at #{note.path}"
        else:
            yield "wrong", f"unsatisfiable: no value fits #{note.path}, so it is never written"


def _printable(text: str) -> str:
    """Tools come from strangers, and must not write control codes to the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
