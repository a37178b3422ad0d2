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

from chat_templates.request import TOOL_NAME_PATTERN, OnConflict
from server.http.body import without_lone_surrogates
from server.protocols.common.encoding import Json

NO_TOKEN_LIMIT = -1  # as llama.cpp and LM Studio spell it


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

    # Frozen, so that pydantic need not copy a model that is a field's default.
    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @classmethod
    def normalize(cls, data: Json) -> Json:
        """Runs before validation. A subclass adds the other forms in which clients send its fields."""
        return {key: value for key, value in data.items() if value is not None}

    @model_validator(mode="before")
    @classmethod
    def _normalize_object(cls, data: Any) -> Any:
        return cls.normalize(data) if isinstance(data, dict) else data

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


def _arguments_text(arguments: Any) -> str:
    return without_lone_surrogates(arguments) if isinstance(arguments, str) else json.dumps(arguments)


def _check_token_limit(limit: int) -> int:
    if limit < 1 and limit != NO_TOKEN_LIMIT:
        raise ValueError(f"it should be at least 1, or {NO_TOKEN_LIMIT} for no limit")
    return limit


def token_limit(given: int | None) -> int | None:
    return None if given == NO_TOKEN_LIMIT else given


def tool_choice_object(choice: Any) -> Any:
    """In OpenAI's protocols. A mode may stand alone, and Mistral's and Anthropic's "any" means "required"."""
    if isinstance(choice, str):
        if choice not in ("none", "auto", "required", "any"):
            raise ValueError("it should be 'none', 'auto', 'required' or an object")
        choice = {"type": choice}
    return {"type": "required"} if isinstance(choice, dict) and choice.get("type") == "any" else choice


JsonSchema = Annotated[dict[str, Any], AfterValidator(_finite)]
PastArguments = Annotated[str, BeforeValidator(_arguments_text)]
TokenLimit = Annotated[int, AfterValidator(_check_token_limit)]
ToolName = Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
Pattern = Annotated[str, Field(max_length=100_000)]
StopString = Annotated[str, Field(max_length=256)]
Unsupported = Annotated[None, refused("this server does not support it")]
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "seed")
_CHAT_ONLY = "only /v1/chat/completions and /v1/completions take this field"
ChatOnly = Annotated[None, refused(_CHAT_ONLY)]


class SamplingFields(RequestModel):
    """The fields of `Sampling` that every protocol takes."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None

    def given(self, names: Iterable[str]) -> Json:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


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
