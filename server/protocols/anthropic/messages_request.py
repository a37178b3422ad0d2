"""The body of POST /v1/messages and /v1/messages/count_tokens."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from server.protocols.common.content import ToolOutput, content_text
from server.protocols.common.encoding import Json
from server.protocols.common.fields import (
    NO_TOKEN_LIMIT,
    JsonSchema,
    PastArguments,
    RefusedConstraintFields,
    RequestModel,
    StopString,
    Unsupported,
    refusing_built_in_tools,
)
from server.protocols.common.tools import ClientTool, FunctionDefinition

TOOL_SEARCH_PREFIX = "tool_search_tool_"
# Calls that Anthropic ran, in a conversation that began there. Their results have types that end in _tool_result.
_SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use")


class MessagesTool(FunctionDefinition):
    schema_key = "input_schema"

    type: Annotated[str, refusing_built_in_tools("bash_", "text_editor_", "computer_", "browser_", "memory_")] = (
        "custom"
    )
    parameters: JsonSchema | None = Field(None, alias="input_schema")
    defer_loading: bool = False

    @cached_property
    def client_tool(self) -> ClientTool | None:
        """None for a server tool, such as web_search_20250305."""
        if self.type not in ("custom", "function") and not self.parameters:
            return None
        made = self.as_client_tool(self.name, self.description)
        reference = {"type": "tool_reference", "tool_name": self.name}
        return replace(made, deferred_definition=reference) if self.defer_loading else made


class ToolChange(RequestModel):
    name: str = ""
    definition: MessagesTool | None = None


class Block(RequestModel):
    type: Literal[
        "text",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "server_tool_result",
        "tool_addition",
        "tool_removal",
    ]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: PastArguments = ""
    tool_use_id: str = ""
    content: ToolOutput = ""
    is_error: bool = False
    status: str = ""
    tool: ToolChange = ToolChange()
    is_tool_search: SkipJsonSchema[bool] = False

    @classmethod
    def normalize(cls, data: Json) -> Json:
        data = super().normalize(data)
        match data.get("type"):
            case "document" | "search_result":
                return {"type": "text", "text": content_text([data])}
            case "compaction":
                return {"type": "text", "text": data.get("content", "")}
            case kind if kind in _SERVER_CALL_TYPES:
                return data | {
                    "type": "tool_use",
                    "is_tool_search": str(data.get("name")).startswith(TOOL_SEARCH_PREFIX),
                }
            case str(kind) if kind.endswith("_tool_result"):
                return data | {"type": "server_tool_result", "is_tool_search": kind.startswith(TOOL_SEARCH_PREFIX)}
        return data


def is_billing_header(text: str) -> bool:
    """Claude Code opens its system prompt with this bookkeeping. It changes, and would spoil the prefix cache."""
    return text.startswith("x-anthropic-billing-header:") and "\n" not in text.strip()


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[list[Block], BeforeValidator(_as_blocks)]


class InputMessage(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class MessagesToolChoice(RequestModel):
    type: Literal["auto", "any", "required", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(RequestModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(RequestModel):
    type: Literal["json_schema"] = "json_schema"
    json_schema: JsonSchema = Field(alias="schema")


class MessagesRequest(RefusedConstraintFields):
    system: Blocks = []
    messages: list[InputMessage] = Field(min_length=1)
    tools: list[MessagesTool] = []
    tool_choice: Annotated[MessagesToolChoice, BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v)] = (
        MessagesToolChoice()
    )
    max_repeated_calls: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=NO_TOKEN_LIMIT)  # 0 only fills the prefix cache
    stop_sequences: list[StopString] = []
    thinking: ThinkingOptions = ThinkingOptions()
    output_format: OutputFormat | None = Field(
        None, validation_alias=AliasChoices(AliasPath("output_config", "format"), "output_format")
    )
    effort: str | None = Field(None, validation_alias=AliasPath("output_config", "effort"))
    mcp_servers: Unsupported = None
