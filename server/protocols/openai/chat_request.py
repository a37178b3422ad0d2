"""The body of POST /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, Field, field_validator, model_validator

from server.protocols.common.content import Content
from server.protocols.common.fields import JsonSchema, PastArguments, RequestModel, ToolName, Unsupported, refused
from server.protocols.openai.shared_request import GenerationRequest

UseTools = Annotated[None, refused("this field is deprecated; use 'tools', 'tool_choice' and 'tool_calls'")]


class CalledFunction(RequestModel):
    name: str
    arguments: PastArguments = ""


class ToolCall(RequestModel):
    id: str = ""
    function: CalledFunction


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    function_call: UseTools = None

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_reasoning(cls, data: Any) -> Any:
        """An empty `reasoning_content` must not hide `reasoning`."""
        is_empty = isinstance(data, dict) and data.get("reasoning_content") == ""
        return {key: value for key, value in data.items() if key != "reasoning_content"} if is_empty else data


class Function(RequestModel):
    name: ToolName
    description: str | None = None
    parameters: JsonSchema = {}
    strict: bool = False


class FunctionTool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool]


class ChatToolChoice(RequestModel):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_member(self) -> "ChatToolChoice":
        if getattr(self, self.type, True) is None:
            raise ValueError(f"the type '{self.type}' needs the field '{self.type}'")
        return self


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[FunctionTool] = []
    tool_choice: ChatToolChoice = ChatToolChoice(type="auto")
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

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _read_mode(cls, choice: Any) -> Any:
        if isinstance(choice, str) and choice not in ("none", "auto", "required"):
            raise ValueError("it should be 'none', 'auto', 'required' or an object")
        return {"type": choice} if isinstance(choice, str) else choice
