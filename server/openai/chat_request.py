"""The body of POST /v1/chat/completions."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, field_validator, model_validator
from pydantic_core import from_json

from chat_templates.request import TOOL_NAME_PATTERN
from server.body import Wire


def _refused(reason: str) -> BeforeValidator:
    """For fields that it would be dishonest to ignore."""

    def refuse(value: Any) -> None:
        if value not in ([], ""):
            raise ValueError(reason)

    return BeforeValidator(refuse)


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        text = part.get(kind) if kind in ("text", "refusal") else part
        if not isinstance(text, str):
            raise ValueError(f"only text parts with a string of text are supported, and this part's type is {kind!r}")
        texts.append(text)
    return "\n".join(texts)


def _finite(schema: dict[str, Any]) -> dict[str, Any]:
    json.dumps(schema, allow_nan=False)  # 1e999 is valid JSON, and reads as infinity
    return schema


Content = Annotated[str, BeforeValidator(_join_parts)]
JsonSchema = Annotated[dict[str, Any], AfterValidator(_finite)]
SchemaOrText = Annotated[JsonSchema, BeforeValidator(lambda v: from_json(v) if isinstance(v, str) else v)]
Pattern = Annotated[str, Field(max_length=100_000)]
Choices = Annotated[list[Annotated[str, Field(max_length=10_000)]], Field(min_length=1, max_length=10_000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(max_length=1024)]
UseTools = Annotated[None, _refused("this field is deprecated; use 'tools', 'tool_choice' and 'tool_calls'")]
Unsupported = Annotated[None, _refused("this server does not support it")]


class CalledFunction(Wire):
    name: str
    arguments: Annotated[str, BeforeValidator(lambda v: v if isinstance(v, str) else json.dumps(v))] = ""


class ToolCall(Wire):
    id: str = ""
    function: CalledFunction


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    function_call: UseTools = None


class Function(Wire):
    name: str = Field(pattern=TOOL_NAME_PATTERN)
    description: str | None = None
    parameters: JsonSchema = {}
    strict: bool = False


class FunctionTool(Wire):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool]


class ChatToolChoice(Wire):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_member(self) -> "ChatToolChoice":
        if getattr(self, self.type, True) is None:
            raise ValueError(f"the type '{self.type}' needs the field '{self.type}'")
        return self


class NamedSchema(Wire):
    description: str | None = None
    json_schema: JsonSchema | None = Field(default=None, alias="schema")
    strict: bool = False


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: JsonSchema | None = Field(default=None, alias="schema")  # where llama.cpp takes it


class StructuredOutputs(Wire):
    json_schema: SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Pattern | None = None
    choice: Choices | None = None
    grammar: Pattern | None = None
    structural_tag: Unsupported = None


class StreamOptions(Wire):
    include_usage: bool = False
    eager_tool_arguments: bool | None = None


class ChatRequest(Wire):
    model: str | None = None
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[FunctionTool] = []
    tool_choice: ChatToolChoice = ChatToolChoice(type="auto")
    parallel_tool_calls: bool = True
    max_repeated_calls: int | None = Field(None, ge=1)
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=128)
    stop: Annotated[list[StopString], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field(
        [], max_length=64
    )
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None

    reasoning_effort: str | None = None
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

    # Constraints, under the names of vLLM, SGLang and llama.cpp.
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText | None = None
    guided_regex: Pattern | None = None
    guided_choice: Choices | None = None
    guided_grammar: Pattern | None = None
    json_schema: SchemaOrText | None = None
    regex: Pattern | None = None
    ebnf: Pattern | None = None
    grammar: Pattern | None = None

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _read_mode(cls, choice: Any) -> Any:
        if isinstance(choice, str) and choice not in ("none", "auto", "required"):
            raise ValueError("it should be 'none', 'auto', 'required' or an object")
        return {"type": choice} if isinstance(choice, str) else choice
