"""The body of POST /v1/responses."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasPath, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from server.protocols.common.content import Content, ToolOutput, assistant_texts
from server.protocols.common.encoding import Json
from server.protocols.common.fields import (
    JsonSchema,
    PastArguments,
    RefusedConstraintFields,
    RequestModel,
    TokenLimit,
    Unsupported,
    refused,
    tool_choice_object,
)
from server.protocols.openai.responses_tools import ResponsesTool

# What OpenAI's hosted tools left in a conversation that began there. The messages after them tell what came of it.
HostedItemType = Literal[
    "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_list_tools"
]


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


class ToolReference(RequestModel):
    type: str = "function"
    name: str = ""
    namespace: str = ""


class ToolUpdateEntry(RequestModel):
    definition: ResponsesTool | None = None
    reference: ToolReference = ToolReference()


class ToolUpdate(RequestModel):
    add: list[ToolUpdateEntry] = []
    remove: list[ToolReference] = []
    replace: list[ToolUpdateEntry] | None = None


class ConfigurationUpdate(RequestModel):
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions | None = None
    tools: ToolUpdate | None = None


class InputItem(RequestModel):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "mcp_call",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
        "configuration_update",
        "item_reference",
        HostedItemType,
    ] = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: PastArguments = ""
    input: str = ""
    output: ToolOutput = ""
    execution: str = "server"  # of a tool search
    tools: list[ResponsesTool] = Field(default_factory=list)
    update: SkipJsonSchema[ConfigurationUpdate | None] = None
    as_sent: SkipJsonSchema[Any] = None

    @classmethod
    def normalize(cls, data: Json) -> Json:
        fields, kind = super().normalize(data), data.get("type")
        if is_item_reference(fields):
            fields["type"] = "item_reference"
        elif kind == "configuration_update":
            fields = {"type": kind, "id": fields.get("id", ""), "update": fields}
        elif kind == "mcp_list_tools":  # its `tools` are OpenAI's to call
            fields.pop("tools", None)
        elif fields.get("role") == "assistant" and isinstance(parts := fields.get("content"), list):
            fields["content"], fields["summary"] = assistant_texts(parts, has_calls=False)
        return fields | {"as_sent": data}

    @model_validator(mode="after")
    def _has_a_role(self) -> Self:
        if self.type == "message" and self.role is None:
            raise ValueError("an input item needs a 'role' or a 'type'")
        return self


def is_item_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


class ResponsesToolChoice(ToolReference):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolReference] | None = None


def _as_items(items: Any) -> Any:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


class ResponsesInput(RequestModel):
    input: Annotated[list[InputItem], BeforeValidator(_as_items)] = []


class ResponsesRequest(RefusedConstraintFields, ResponsesInput):
    instructions: str | None = None
    tools: list[ResponsesTool] = []
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(tool_choice_object)] = ResponsesToolChoice(type="auto")
    parallel_tool_calls: bool = True
    max_repeated_calls: int | None = Field(None, ge=1)
    max_output_tokens: TokenLimit | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0, le=20)
    truncation: Literal["auto", "disabled"] = "disabled"
    prewarm: bool = Field(False, validation_alias=AliasPath("prompt_cache_options", "prewarm"))
    metadata: JsonSchema = {}
    store: bool = True
    previous_response_id: str | None = None

    conversation: Annotated[None, refused("this server keeps no conversations; use 'previous_response_id'")] = None
    prompt: Annotated[None, refused("this server keeps no prompts; send the text in 'instructions'")] = None
    background: Unsupported = None
    moderation: Unsupported = None
