"""The body of POST /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from server.protocols.common.content import Content, ToolOutput
from server.protocols.common.fields import (
    JsonSchema,
    PastArguments,
    Pattern,
    RefusedConstraintFields,
    RequestModel,
    ToolName,
    Unsupported,
    refused,
    refusing_built_in_tools,
)

_STATELESS = "this server keeps no state; send the whole conversation in 'input'"
Stateful = Annotated[None, refused(_STATELESS)]


class ReasoningPart(RequestModel):
    text: str = ""


class InputItem(RequestModel):
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    summary: list[ReasoningPart] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: PastArguments = ""
    input: str = ""
    output: ToolOutput = ""

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_references(cls, kind: Any) -> Any:
        if kind == "item_reference":
            raise ValueError(f"{_STATELESS}, and set 'store' to false")
        return kind


class InputFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: Pattern = ""


class ResponsesTool(RequestModel):
    # Hosted tools, such as web_search, are skipped.
    type: Annotated[str, refusing_built_in_tools("shell", "local_shell", "apply_patch", "computer")] = "function"
    name: ToolName | None = None
    description: str | None = None
    parameters: JsonSchema = {}
    strict: bool = False
    defer_loading: bool = False
    format: InputFormat = InputFormat()
    tools: list["ResponsesTool"] = []  # of a namespace


class NamedTool(RequestModel):
    name: str = ""
    namespace: str = ""


class ResponsesToolChoice(NamedTool):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = []


class TextFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    json_schema: JsonSchema | None = Field(default=None, alias="schema")
    strict: bool = False


class TextOptions(RequestModel):
    format: TextFormat = TextFormat()


class ReasoningOptions(RequestModel):
    effort: str | None = None


def _as_items(items: Any) -> Any:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


class ResponsesRequest(RefusedConstraintFields):
    instructions: str | None = None
    input: Annotated[list[InputItem], BeforeValidator(_as_items)] = []
    tools: list[ResponsesTool] = []
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v)] = (
        ResponsesToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    max_repeated_calls: int | None = Field(None, ge=1)
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: JsonSchema = {}

    previous_response_id: Stateful = None
    conversation: Stateful = None
    prompt: Stateful = None
    background: Stateful = None
    top_logprobs: Unsupported = None
