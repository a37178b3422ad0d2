"""From a Chat Completions body to the internal request."""

from dataclasses import replace
from functools import partial

from chat_templates.request import Call, Message, ToolChoice, TurnRequest
from server.config.settings import ApiSettings
from server.http.errors import ApiError
from server.protocols.common.respond import TranslatedRequest
from server.protocols.common.tools import Catalog, by_unique_name
from server.protocols.openai.chat_reply import ChatReply
from server.protocols.openai.chat_request import ChatMessage, ChatRequest
from server.protocols.openai.shared_request import find_answer, generation, text_request

CHAT_PARAMS = {"template_options": "chat_template_kwargs"}


def translate_chat(body: ChatRequest, settings: ApiSettings) -> TranslatedRequest:
    model_name, catalog = settings.resolve_model(body.model), chat_catalog(body)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    is_eager = body.stream_options.eager_tool_arguments
    streams_arguments = body.stream and (settings.eager_tool_arguments if is_eager is None else is_eager)
    # A custom tool's input is sent out of its JSON, and so only once that is whole.
    has_custom = any(tool.type == "custom" for tool in body.tools)
    params = CHAT_PARAMS | {"answer": find_answer(body)[0]}
    if len(catalog.tools) == len(body.tools) and not has_custom:  # or an error's index is not the client's
        params["schema"] = "tools[{}].function.parameters"
    return TranslatedRequest(
        replace(turn_request(body, catalog), streams_arguments=streams_arguments and not has_custom),
        replace(generation(body, body.top_logprobs if body.logprobs else None), is_traced=body.trace),
        body.stream,
        params,
        partial(ChatReply, body, model_name, catalog),
    )


def chat_catalog(body: ChatRequest) -> Catalog:
    return Catalog(
        by_unique_name((f"tools[{i}].{tool.type}.name", tool.client_tool) for i, tool in enumerate(body.tools))
    )


def turn_request(body: ChatRequest, catalog: Catalog) -> TurnRequest:
    request = text_request(body)
    if body.continue_final_message and request.answer is not None:
        raise ApiError(400, "A message cannot be continued under a constraint on its text.", "continue_final_message")
    if body.continue_final_message and body.messages[-1].tool_calls:
        raise ApiError(400, "A message with tool calls cannot be continued.", "continue_final_message")
    return replace(
        request,
        messages=tuple(_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)),
        tools=catalog.tools,
        tool_choice=catalog.checked(_tool_choice(body)),
        template_options={key: value for key, value in body.chat_template_kwargs.items() if value is not None},
        reasoning_effort=body.reasoning_effort,
        thinking_budget=body.thinking_token_budget,
        adds_generation_prompt=body.add_generation_prompt,
        continues_last_message=body.continue_final_message,
    )


def _message(message: ChatMessage, path: str) -> Message:
    if message.role == "assistant":
        calls = tuple(Call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls)
        return Message("assistant", message.content or message.refusal, message.reasoning, calls, name=message.name)
    if message.role == "tool":
        if message.tool_call_id is None:
            raise ApiError(400, "A tool message needs a 'tool_call_id'.", f"{path}.tool_call_id")
        return Message("tool", message.content or "", call_id=message.tool_call_id, name=message.name)
    if message.content is None:
        raise ApiError(400, f"A {message.role} message needs 'content'.", f"{path}.content")
    return Message("user" if message.role == "user" else "system", message.content, name=message.name)


def _tool_choice(body: ChatRequest) -> ToolChoice:
    given, max_repeats = body.tool_choice, body.max_repeated_calls
    if given.type == "function" or given.type == "custom":
        return ToolChoice("required", (getattr(given, given.type).name,), False, max_repeats)
    if given.type == "allowed_tools":
        assert given.allowed_tools is not None
        names = tuple(tool.client_tool.name for tool in given.allowed_tools.tools)
        return ToolChoice(given.allowed_tools.mode, names, body.parallel_tool_calls, max_repeats)
    return ToolChoice(given.type, None, body.parallel_tool_calls, max_repeats)
