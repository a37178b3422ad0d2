"""From a Chat Completions body to the internal request."""

from dataclasses import replace
from functools import partial

from chat_templates.request import Call, Message, Tool, ToolChoice, TurnRequest
from server.config.settings import ApiSettings
from server.http.errors import ApiError
from server.protocols.common.fields import checked_choice, function_tool, unique_tools
from server.protocols.common.respond import TranslatedRequest
from server.protocols.openai.chat_reply import ChatReply
from server.protocols.openai.chat_request import ChatMessage, ChatRequest
from server.protocols.openai.shared_request import find_answer, generation, text_request

CHAT_PARAMS = {"template_options": "chat_template_kwargs", "schema": "tools[{}].function.parameters"}


def translate_chat(body: ChatRequest, settings: ApiSettings) -> TranslatedRequest:
    new_reply = partial(ChatReply, body, settings.resolve_model(body.model))
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    is_eager = body.stream_options.eager_tool_arguments
    streams_arguments = body.stream and (settings.eager_tool_arguments if is_eager is None else is_eager)
    return TranslatedRequest(
        replace(turn_request(body), streams_arguments=streams_arguments),
        replace(generation(body, body.top_logprobs if body.logprobs else None), is_traced=body.trace),
        body.stream,
        CHAT_PARAMS | {"answer": find_answer(body)[0]},
        new_reply,
    )


def turn_request(body: ChatRequest) -> TurnRequest:
    request = text_request(body)
    if body.continue_final_message and request.answer is not None:
        raise ApiError(400, "A message cannot be continued under a constraint on its text.", "continue_final_message")
    if body.continue_final_message and body.messages[-1].tool_calls:
        raise ApiError(400, "A message with tool calls cannot be continued.", "continue_final_message")
    tools = unique_tools(
        (f"tools[{index}].function.name", function_tool(f.name, f.description, f.parameters, f.strict))
        for index, f in enumerate(tool.function for tool in body.tools)
    )
    return replace(
        request,
        messages=tuple(_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)),
        tools=tools,
        tool_choice=_tool_choice(body, tools),
        template_options={key: value for key, value in body.chat_template_kwargs.items() if value is not None},
        reasoning_effort=body.reasoning_effort,
        thinking_budget=body.thinking_token_budget,
        adds_generation_prompt=body.add_generation_prompt,
        continues_last_message=body.continue_final_message,
    )


def _message(message: ChatMessage, path: str) -> Message:
    if message.role == "assistant":
        calls = tuple(Call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls)
        return Message("assistant", message.content or message.refusal, message.reasoning, calls)
    if message.role == "tool":
        if message.tool_call_id is None:
            raise ApiError(400, "A tool message needs a 'tool_call_id'.", f"{path}.tool_call_id")
        return Message("tool", message.content or "", call_id=message.tool_call_id)
    if message.content is None:
        raise ApiError(400, f"A {message.role} message needs 'content'.", f"{path}.content")
    return Message("user" if message.role == "user" else "system", message.content)


def _tool_choice(body: ChatRequest, tools: tuple[Tool, ...]) -> ToolChoice:
    given = body.tool_choice
    if given.type == "function":
        assert given.function is not None
        choice = ToolChoice("required", (given.function.name,), is_parallel=False)
    elif given.type == "allowed_tools":
        assert given.allowed_tools is not None
        names = tuple(tool.function.name for tool in given.allowed_tools.tools)
        choice = ToolChoice(given.allowed_tools.mode, names, body.parallel_tool_calls)
    else:
        choice = ToolChoice(given.type, None, body.parallel_tool_calls)
    return checked_choice(replace(choice, max_repeats=body.max_repeated_calls), tools)
