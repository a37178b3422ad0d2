"""The body of POST /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from server.protocols.common.content import ToolOutput
from server.protocols.common.fields import (
    JsonSchema,
    PastArguments,
    RefusedConstraintFields,
    RequestModel,
    StopString,
    ToolName,
    Unsupported,
    refusing_built_in_tools,
)


class Block(RequestModel):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: PastArguments = ""
    tool_use_id: str = ""
    content: ToolOutput = ""
    is_error: bool = False
    status: str = ""


def is_billing_header(text: str) -> bool:
    """Claude Code opens its system prompt with this bookkeeping. It changes, and would spoil the prefix cache."""
    return text.startswith("x-anthropic-billing-header:") and "\n" not in text.strip()


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[list[Block], BeforeValidator(_as_blocks)]


class InputMessage(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class MessagesTool(RequestModel):
    # Server tools, such as web_search_20250305, are skipped.
    type: Annotated[str, refusing_built_in_tools("bash_", "text_editor_", "computer_", "browser_", "memory_")] = (
        "custom"
    )
    name: ToolName
    description: str | None = None
    input_schema: JsonSchema = {}
    strict: bool = False


class MessagesToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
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
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    max_repeated_calls: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[StopString] = []
    thinking: ThinkingOptions = ThinkingOptions()
    output_format: OutputFormat | None = Field(
        None, validation_alias=AliasChoices(AliasPath("output_config", "format"), "output_format")
    )
    effort: str | None = Field(None, validation_alias=AliasPath("output_config", "effort"))
    mcp_servers: Unsupported = None
