"""The fields that Chat Completions and Completions share: sampling, limits and constraints on the text."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field
from pydantic_core import from_json

from chat_templates.request import JsonAnswer, PatternAnswer, TurnRequest
from server.http.errors import ApiError
from server.protocols.common.fields import (
    SAMPLING_FIELDS,
    CommonFields,
    JsonSchema,
    Pattern,
    RequestModel,
    StopString,
    TokenLimit,
    Unsupported,
    token_limit,
)
from server.service.prepare import GenerationSettings

SchemaOrText = Annotated[JsonSchema, BeforeValidator(lambda v: from_json(v) if isinstance(v, str) else v)]
AllowedTexts = Annotated[list[Annotated[str, Field(max_length=10_000)]], Field(min_length=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]

_SAMPLING_FIELDS = {
    *SAMPLING_FIELDS,
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
}
# Signs of a schema that is not under `schema`, where it would otherwise be ignored.
_STRAY_SCHEMA_KEYS = ("type", "properties", "$ref", "anyOf", "oneOf", "parameters", "input_schema", "inputSchema")


class NamedSchema(RequestModel):
    description: str | None = None
    json_schema: JsonSchema | None = Field(default=None, alias="schema")
    strict: bool = False
    stray_keyword: Any = Field(None, validation_alias=AliasChoices(*_STRAY_SCHEMA_KEYS))


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: JsonSchema | None = Field(default=None, alias="schema")  # where llama.cpp takes it


class StructuredOutputs(RequestModel):
    json_schema: SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Pattern | None = None
    choice: AllowedTexts | None = None
    grammar: Pattern | None = None
    structural_tag: Unsupported = None


class StreamOptions(RequestModel):
    include_usage: bool = False
    eager_tool_arguments: bool | None = None


class GenerationRequest(CommonFields):
    stream_options: StreamOptions = StreamOptions()

    max_tokens: TokenLimit | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1)
    stop: Annotated[list[StopString], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field([])
    stop_token_ids: list[int] = Field([])
    ignore_eos: bool = False

    min_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None

    response_format: ResponseFormat = ResponseFormat(type="text")
    # Constraints, under the names of vLLM, SGLang and llama.cpp.
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText | None = None
    guided_regex: Pattern | None = None
    guided_choice: AllowedTexts | None = None
    guided_grammar: Pattern | None = None
    json_schema: SchemaOrText | None = None
    regex: Pattern | None = None
    ebnf: Pattern | None = None
    grammar: Pattern | None = None


def text_request(body: GenerationRequest) -> TurnRequest:
    """The request without its conversation."""
    stops = tuple(filter(None, body.stop))
    return TurnRequest(
        (),
        answer=find_answer(body)[1],
        stop_strings=stops,
        stop_token_ids=frozenset(body.stop_token_ids),
        on_conflict=body.on_conflict,
    )


def generation(body: GenerationRequest, num_top_logprobs: int | None) -> GenerationSettings:
    sampling = body.given(_SAMPLING_FIELDS) | {"num_top_logprobs": num_top_logprobs}
    return GenerationSettings(sampling, token_limit(body.max_tokens), body.min_tokens, body.ignore_eos, body.n)


def find_answer(body: GenerationRequest) -> tuple[str, JsonAnswer | PatternAnswer | None]:
    """The constraint on the reply's text, and the field that gives it."""
    vllm = body.structured_outputs
    found: list[tuple[str, JsonAnswer | PatternAnswer]] = []
    if answer := _response_format(body.response_format):
        found.append(("response_format", answer))
    if vllm.json_object:
        found.append(("structured_outputs.json_object", JsonAnswer()))
    schemas = {
        "structured_outputs.json": vllm.json_schema,
        "guided_json": body.guided_json,
        "json_schema": body.json_schema,
    }
    found += [(name, JsonAnswer(schema)) for name, schema in schemas.items() if schema is not None]
    regexes = {"structured_outputs.regex": vllm.regex, "guided_regex": body.guided_regex, "regex": body.regex}
    found += [(name, PatternAnswer("regex", (text,))) for name, text in regexes.items() if text]
    choices = {"structured_outputs.choice": vllm.choice, "guided_choice": body.guided_choice}
    found += [(name, PatternAnswer("choice", tuple(texts))) for name, texts in choices.items() if texts]
    grammars = {
        "structured_outputs.grammar": vllm.grammar,
        "guided_grammar": body.guided_grammar,
        "ebnf": body.ebnf,
        "grammar": body.grammar,
    }
    found += [(name, PatternAnswer("grammar", (text,))) for name, text in grammars.items() if text]
    if len(found) > 1:
        raise ApiError(400, f"'{found[0][0]}' and '{found[1][0]}' both constrain the reply; give one.", found[1][0])
    return found[0] if found else ("response_format", None)


def _response_format(given: ResponseFormat) -> JsonAnswer | None:
    if given.type == "text":
        return None
    if (named := given.json_schema) is not None:
        schema = given.bare_schema if named.json_schema is None else named.json_schema
        if schema is None and named.stray_keyword is not None:
            raise ApiError(400, "The schema belongs under 'json_schema.schema'.", "response_format.json_schema.schema")
        return JsonAnswer(schema, named.description, named.strict)
    if given.type == "json_schema" and given.bare_schema is None:
        raise ApiError(400, "The type 'json_schema' needs the field 'json_schema'.", "response_format.json_schema")
    return JsonAnswer(given.bare_schema)
