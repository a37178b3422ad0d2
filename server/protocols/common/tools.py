"""From the tools that a client declares, in any protocol, to those that the model sees."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from pydantic.json_schema import SkipJsonSchema

from chat_templates.request import SchemaNote, Tool, ToolChoice
from server.http.errors import ApiError
from server.protocols.common.encoding import Json
from server.protocols.common.fields import JsonSchema, Pattern, RequestModel, ToolName
from server.protocols.common.tool_schema import FoundSchema, find_schema


@dataclass(frozen=True)
class ClientTool:
    """A tool, with what a reply needs to name it as the client does."""

    tool: Tool
    name: str
    kind: Literal["function", "custom", "search"] = "function"
    namespace: str | None = None
    notes: tuple[SchemaNote, ...] = ()
    is_masked_out: bool = False
    deferred_definition: Json | None = None  # if the client expects a tool search to load it


class FunctionDefinition(RequestModel):
    schema_key: ClassVar[str] = "parameters"

    name: ToolName
    description: str | None = None
    parameters: JsonSchema | None = None  # None takes no arguments, and {} takes any
    strict: bool = False
    found: SkipJsonSchema[Any] = None  # a FoundSchema

    @classmethod
    def normalize(cls, data: Json) -> Json:
        data = super().normalize(data)
        found = find_schema(data, cls.schema_key)
        if cls.schema_key in data or found.notes:
            data[cls.schema_key] = found.schema or {"type": "object", "properties": {}}  # templates read these keys
        return data | {"found": found}

    def as_client_tool(self, model_name: str, description: str | None) -> ClientTool:
        found: FoundSchema = self.found
        tool = Tool(model_name, description, self.parameters or Tool(model_name).parameters, self.strict)
        notes = tuple(replace(note, tool=model_name) for note in found.notes)
        return ClientTool(tool, self.name, notes=notes, is_masked_out=found.schema is None)


class InputFormat(RequestModel):
    """Of a custom tool."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: Pattern = ""

    @classmethod
    def normalize(cls, data: Json) -> Json:
        """Chat Completions nests the grammar's fields, and Responses does not."""
        nested = data.get("grammar")
        return super().normalize(data | nested if isinstance(nested, dict) else data)


def custom_tool(name: str, description: str | None, input_format: InputFormat) -> Tool:
    """To the model, it is a function of one string."""
    text, grammar = {"type": "string"}, None
    if input_format.type == "grammar" and input_format.syntax == "regex":
        text["pattern"] = f"^(?:{input_format.definition})$"
    elif input_format.type == "grammar":
        grammar = input_format.definition
        text["description"] = f"Text in this Lark grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return Tool(name, description, parameters, input_grammar=grammar)


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text})


def custom_input(arguments: str) -> str:
    return json.loads(arguments)["input"]


def by_unique_name(declared: Iterable[tuple[str, ClientTool]]) -> dict[str, ClientTool]:
    """Takes each tool with the path of its name in the body, for the error. Equal copies count once."""
    by_name: dict[str, ClientTool] = {}
    for path, client_tool in declared:
        first = by_name.setdefault(client_tool.tool.name, client_tool)
        if first is not client_tool and first.tool != client_tool.tool:
            raise ApiError(400, f"Two different tools are named '{first.tool.name}'.", path)
    return by_name


class Catalog:
    """The tools of one turn."""

    def __init__(self, by_name: dict[str, ClientTool]) -> None:
        self.by_name = by_name  # as the model calls them
        self.tools = tuple([entry.tool for entry in by_name.values() if not entry.is_masked_out])
        self.notes = tuple([note for entry in by_name.values() for note in entry.notes])

    def checked(self, choice: ToolChoice) -> ToolChoice:
        if unknown := set(choice.names or ()) - self.by_name.keys():
            raise ApiError(400, f"'tool_choice' names '{min(unknown)}', which is not in 'tools'.", "tool_choice")
        if choice.names is not None:
            names = dict.fromkeys(choice.names)  # without repeats, as the choice becomes part of a cache's key
            choice = replace(choice, names=tuple(name for name in names if not self.by_name[name].is_masked_out))
        if choice.mode == "required" and (not self.tools or choice.names == ()):
            cause = next((f" In '{n.tool}', {n.message}" for n in self.notes if n.action == "masked_out"), "")
            raise ApiError(400, f"'tool_choice' requires a call, but there is no tool to call.{cause}", "tool_choice")
        return choice
