"""From a Responses body to the internal request."""

from functools import partial

from chat_templates.request import JsonAnswer, ToolChoice, TurnRequest
from server.config.settings import ApiSettings
from server.http.errors import ApiError
from server.protocols.common.fields import SAMPLING_FIELDS, token_limit
from server.protocols.common.respond import TranslatedRequest
from server.protocols.openai.responses_conversation import read_conversation
from server.protocols.openai.responses_reply import ResponsesReply
from server.protocols.openai.responses_request import InputItem, ResponsesRequest, TextFormat
from server.protocols.openai.responses_state import ResponseSaver
from server.protocols.openai.responses_tools import flat_name
from server.service.prepare import GenerationSettings

# No index for a schema: namespaces and skipped tools shift them, and the message names the tool.
_PARAMS = {"messages": "input", "answer": "text.format"}


def translate_responses(
    body: ResponsesRequest, items: list[InputItem], saver: ResponseSaver, settings: ApiSettings
) -> TranslatedRequest:
    """`items` is the whole conversation, with what the body only refers to."""
    model_name, conversation = settings.resolve_model(body.model), read_conversation(body, items)
    request = TurnRequest(
        conversation.messages,
        conversation.catalog.tools,
        conversation.catalog.checked(_tool_choice(body)),
        _answer(conversation.text_format),
        streams_arguments=body.stream and settings.eager_tool_arguments,
        reasoning_effort=conversation.reasoning_effort,
        on_conflict=body.on_conflict,
    )
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    sampling = body.given(SAMPLING_FIELDS) | {"num_top_logprobs": body.top_logprobs if wants_logprobs else None}
    generation = GenerationSettings(sampling, 0 if body.prewarm else token_limit(body.max_output_tokens))
    new_reply = partial(ResponsesReply, body, model_name, conversation, saver)
    return TranslatedRequest(request, generation, body.stream, _PARAMS, new_reply, body.truncation == "auto")


def _tool_choice(body: ResponsesRequest) -> ToolChoice:
    given, max_repeats = body.tool_choice, body.max_repeated_calls
    if given.type == "function" or given.type == "custom":
        return ToolChoice("required", (flat_name(given.namespace, given.name),), False, max_repeats)
    if given.type == "allowed_tools":
        names = tuple(flat_name(tool.namespace, tool.name) for tool in given.tools or () if tool.name)
        return ToolChoice(given.mode, names, body.parallel_tool_calls, max_repeats)
    return ToolChoice(given.type, None, body.parallel_tool_calls, max_repeats)


def _answer(given: TextFormat) -> JsonAnswer | None:
    if given.type == "json_schema" and given.json_schema is None:
        raise ApiError(400, "The type 'json_schema' needs the field 'schema'.", "text.format.schema")
    return None if given.type == "text" else JsonAnswer(given.json_schema, given.description, given.strict)
