"""Building blocks for the protocols' request bodies."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    model_validator,
)

from chat_templates.request import TOOL_NAME_PATTERN, OnConflict, Tool, ToolChoice
from server.http.errors import ApiError


def _with_fail_fast(schema: Any) -> Any:
    """Stops validation at a container's first bad item. Otherwise pydantic builds an error for each of a million."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for key in schema.keys() - {"default", "metadata"} if isinstance(schema.get("type"), str) else schema:
            _with_fail_fast(schema[key])
    for item in schema if isinstance(schema, list) else ():
        _with_fail_fast(item)
    return schema


class RequestModel(BaseModel):
    """Null counts as absent and unknown keys are ignored, as clients send both."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return _with_fail_fast(handler(source))


def refused(reason: str, *harmless: Any) -> BeforeValidator:
    """Refuses a field that is set, for fields whose effect the client would miss if they were ignored."""

    def refuse(value: Any) -> None:
        if value not in ([], "", False, *harmless):
            raise ValueError(reason)

    return BeforeValidator(refuse)


def refusing_built_in_tools(*prefixes: str) -> AfterValidator:
    """Refuses the types of tool that the client runs, but whose schema only the vendor's models know."""

    def check(kind: str) -> str:
        if kind.startswith(prefixes):
            raise ValueError("this model does not know that built-in tool; declare it with a schema of its own")
        return kind

    return AfterValidator(check)


def _finite(schema: dict[str, Any]) -> dict[str, Any]:
    json.dumps(schema, allow_nan=False)  # 1e999 is valid JSON, and reads as infinity
    return schema


JsonSchema = Annotated[dict[str, Any], AfterValidator(_finite)]
PastArguments = Annotated[str, BeforeValidator(lambda v: v if isinstance(v, str) else json.dumps(v))]
ToolName = Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
Pattern = Annotated[str, Field(max_length=100_000)]
StopString = Annotated[str, Field(max_length=256)]
Unsupported = Annotated[None, refused("this server does not support it")]
_CHAT_ONLY = "only /v1/chat/completions and /v1/completions take this field"
ChatOnly = Annotated[None, refused(_CHAT_ONLY)]


class SamplingFields(RequestModel):
    """The fields of `Sampling` that every protocol takes."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None


class CommonFields(SamplingFields):
    """The fields that are the same in every protocol."""

    model: str | None = None
    stream: bool = False
    on_conflict: OnConflict | None = None


class RefusedConstraintFields(CommonFields):
    """For protocols that do not take Chat Completions' constraints. One that is sent must not be ignored."""

    response_format: Annotated[None, refused(_CHAT_ONLY, {"type": "text"})] = None
    structured_outputs: ChatOnly = None
    guided_json: ChatOnly = None
    guided_regex: ChatOnly = None
    guided_choice: ChatOnly = None
    guided_grammar: ChatOnly = None
    json_schema: ChatOnly = None
    regex: ChatOnly = None
    ebnf: ChatOnly = None
    grammar: ChatOnly = None


def function_tool(name: str, description: str | None, parameters: dict[str, Any], is_strict: bool) -> Tool:
    return Tool(name, description, parameters or Tool(name).parameters, is_strict)


def unique_tools(tools: Iterable[tuple[str, Tool]]) -> tuple[Tool, ...]:
    """Takes each tool with the path of its name in the body, for the error."""
    by_name: dict[str, Tool] = {}
    for path, tool in tools:
        if by_name.setdefault(tool.name, tool) is not tool:
            raise ApiError(400, f"Two tools are named '{tool.name}'.", path)
    return tuple(by_name.values())


def checked_choice(choice: ToolChoice, tools: tuple[Tool, ...]) -> ToolChoice:
    if unknown := set(choice.names or ()) - {tool.name for tool in tools}:
        raise ApiError(400, f"'tool_choice' names '{min(unknown)}', which is not in 'tools'.", "tool_choice")
    if choice.mode == "required" and (not tools or choice.names == ()):
        raise ApiError(400, "'tool_choice' requires a call, but there is no tool to call.", "tool_choice")
    return choice
