"""The body of POST /v1/chat/completions."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field, model_validator

from server.protocols.common.content import Content, assistant_texts, result_text
from server.protocols.common.encoding import Json
from server.protocols.common.fields import (
    PastArguments,
    RequestModel,
    ToolName,
    Unsupported,
    refused,
    tool_choice_object,
)
from server.protocols.common.tools import ClientTool, FunctionDefinition, InputFormat, custom_arguments, custom_tool
from server.protocols.openai.shared_request import GenerationRequest

UseTools = Annotated[None, refused("this field is deprecated; use 'tools', 'tool_choice' and 'tool_calls'")]


class CalledFunction(RequestModel):
    name: str
    arguments: PastArguments = ""


class ToolCall(RequestModel):
    id: str = ""
    function: CalledFunction

    @classmethod
    def normalize(cls, data: Json) -> Json:
        match data.get("custom"):
            case {"name": name, "input": str(text)}:
                data = data | {"function": {"name": name, "arguments": custom_arguments(text)}}
        return super().normalize(data)


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str = ""
    refusal: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: UseTools = None

    @classmethod
    def normalize(cls, data: Json) -> Json:
        data = super().normalize(data)
        if data.get("role") == "tool":
            data["content"] = result_text(data.get("content", ""))
        elif data.get("role") == "assistant":
            in_parts = ""
            if isinstance(parts := data.get("content"), list):
                data["content"], in_parts = assistant_texts(parts, has_calls=bool(data.get("tool_calls")))
            data["reasoning"] = data.get("reasoning_content") or data.get("reasoning") or in_parts
        return data


class WithMemberOfItsType(RequestModel):
    """Where `type` names another field, that one is required."""

    type: str

    @model_validator(mode="after")
    def _has_its_member(self) -> Self:
        if getattr(self, self.type, True) is None:
            raise ValueError(f"the type '{self.type}' needs the field '{self.type}'")
        return self


class CustomDefinition(RequestModel):
    name: ToolName
    description: str | None = None
    format: InputFormat = InputFormat()


class ChatTool(WithMemberOfItsType):
    type: Literal["function", "custom"] = "function"
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None

    @classmethod
    def normalize(cls, data: Json) -> Json:
        """A schema that stands beside `function` counts as inside it."""
        data = super().normalize(data)
        if isinstance(function := data.get("function"), dict):
            data["function"] = data | super().normalize(function)
        return data

    @cached_property
    def client_tool(self) -> ClientTool:
        if self.type == "custom":
            custom = self.custom
            assert custom is not None
            return ClientTool(custom_tool(custom.name, custom.description, custom.format), custom.name, "custom")
        assert self.function is not None
        return self.function.as_client_tool(self.function.name, self.function.description)


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class Named(RequestModel):
    name: ToolName


class ChatToolChoice(WithMemberOfItsType):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "function"
    function: Named | None = None
    custom: Named | None = None
    allowed_tools: AllowedTools | None = None


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ChatTool] = []
    tool_choice: Annotated[ChatToolChoice, BeforeValidator(tool_choice_object)] = ChatToolChoice(type="auto")
    parallel_tool_calls: bool = True
    max_repeated_calls: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    trace: bool = False

    reasoning_effort: str | None = None
    thinking_token_budget: int | None = Field(
        None,
        ge=0,
        validation_alias=AliasChoices(
            "thinking_token_budget", "thinking_budget", AliasPath("chat_template_kwargs", "thinking_budget")
        ),
    )
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    modalities: list[Literal["text"]] = []
    audio: Unsupported = None
    web_search_options: Unsupported = None
    moderation: Unsupported = None
    chat_template: Unsupported = None
    functions: UseTools = None
    function_call: UseTools = None
