"""Runs `tooljig check`: how each tool in a file would be enforced, with no model loaded."""

import re
import reprlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from chat_templates.request import TOOL_NAME_PATTERN
from decoding.constraints.constraint import GrammarError
from decoding.constraints.schema import SchemaError, SchemaLimitError
from decoding.constraints.schema_loader import load_schema
from decoding.constraints.worker import Worker
from server.commands.near_misses import near_misses
from server.commands.tool_files import FoundTool, read_tools
from server.errors import StartError

_MAX_FILE_BYTES = 50_000_000


def check(file: str) -> int:
    """Returns the exit status: 1 if any tool is wrong."""
    tools = _read(file)
    names = Counter(_name(tool) for tool in tools if not tool.is_bare)
    num_wrong = 0
    for tool in tools:
        findings = [*_label_findings(tool, names[_name(tool)]), *_schema_findings(tool)]
        num_wrong += any(kind == "wrong" for kind, _ in findings)
        print(_printable(_name(tool)))
        for kind, text in findings:
            print(f"  {kind + ':':6} {_printable(text)}")
    print(f"\n{len(tools)} checked, {num_wrong} wrong")
    return 1 if num_wrong else 0


def _read(file: str) -> list[FoundTool]:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES:,} bytes")
        tools = read_tools(data)
    except (OSError, ValueError, RecursionError) as error:
        raise StartError(f"cannot read {file}: {error}") from None
    if not tools:
        raise StartError(f"{file} has no tools")
    return tools


def _name(tool: FoundTool) -> str:
    return tool.name if isinstance(tool.name, str) else reprlib.repr(tool.name)


def _label_findings(tool: FoundTool, num_with_same_name: int) -> Iterator[tuple[str, str]]:
    if tool.is_bare:
        return
    if not (isinstance(tool.name, str) and re.fullmatch(TOOL_NAME_PATTERN, tool.name)):
        yield "wrong", f"a name must match {TOOL_NAME_PATTERN}"
    elif num_with_same_name > 1:
        yield "wrong", "a different tool has the same name"
    if not (isinstance(tool.description, str) and tool.description.strip()):
        yield "wrong", "no description: the model has only the name to go by"


def _schema_findings(tool: FoundTool) -> Iterator[tuple[str, str]]:
    yield from (("wrong", f"misplaced: {note.message}") for note in tool.notes)
    if tool.schema is None and tool.notes:
        return
    try:
        with Worker() as worker:
            schema = load_schema(tool.schema, worker, arguments=not tool.is_bare).schema
    except (SchemaError, GrammarError, RecursionError) as error:  # Pickling for the worker recurses.
        is_malformed = isinstance(error, SchemaError) and not isinstance(error, SchemaLimitError)
        yield "wrong", f"{'malformed' if is_malformed else 'past a limit'}: {error}"
        return
    for reread in schema.rereads:
        yield "wrong", f"reread at #{reread.path}/{reread.keyword}: {reread.message}"
    if isinstance(schema.document, dict):
        yield from (("wrong", text) for text in near_misses(schema.document))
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
