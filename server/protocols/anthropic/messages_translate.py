"""From a Messages body to the internal request."""

from collections.abc import Iterator
from functools import partial

from chat_templates.request import Call, JsonAnswer, Message, ToolChoice, TurnRequest
from server.config.settings import ApiSettings
from server.http.errors import ApiError
from server.protocols.anthropic.messages_reply import MessagesReply
from server.protocols.anthropic.messages_request import Block, InputMessage, MessagesRequest, is_billing_header
from server.protocols.common.fields import SamplingFields, checked_choice, function_tool, unique_tools
from server.protocols.common.respond import TranslatedRequest
from server.service.prepare import GenerationSettings

_BLOCK_TYPES = {
    "system": {"text"},
    "user": {"text", "tool_result"},
    "assistant": {"text", "thinking", "redacted_thinking", "tool_use"},
}


def translate_messages(body: MessagesRequest, settings: ApiSettings) -> TranslatedRequest:
    new_reply = partial(MessagesReply, settings.resolve_model(body.model))
    tools = unique_tools(
        (f"tools[{index}].name", function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
        for index, tool in enumerate(body.tools)
        if tool.type == "custom" or tool.input_schema
    )
    system = _text([b for b in body.system if not is_billing_header(b.text)])
    messages = [Message("system", system)] if system else []
    messages += [
        m for index, input_message in enumerate(body.messages) for m in _messages(input_message, f"messages[{index}]")
    ]
    is_prefill = messages[-1].role == "assistant" and not messages[-1].calls
    if is_prefill and body.output_format is not None:
        raise ApiError(400, "A last assistant message cannot be continued under a format.", "output_config.format")
    if is_prefill and not messages[-1].content and len(messages) > 1:
        is_prefill, messages = False, messages[:-1]
    request = TurnRequest(
        tuple(messages),
        tools,
        checked_choice(_tool_choice(body), tools),
        JsonAnswer(body.output_format.json_schema) if body.output_format else None,
        stop_strings=tuple(filter(None, body.stop_sequences)),
        streams_arguments=body.stream and settings.eager_tool_arguments,
        template_options={"enable_thinking": body.thinking.type != "disabled"},
        reasoning_effort=body.effort,
        thinking_budget=body.thinking.budget_tokens,
        continues_last_message=is_prefill,
        on_conflict=body.on_conflict,
    )
    generation = GenerationSettings(
        body.model_dump(include={*SamplingFields.model_fields}, exclude_none=True), body.max_tokens
    )
    return TranslatedRequest(request, generation, body.stream, {"answer": "output_config.format"}, new_reply)


def _tool_choice(body: MessagesRequest) -> ToolChoice:
    given = body.tool_choice
    if given.type == "tool":
        return ToolChoice("required", (given.name,), False, body.max_repeated_calls)
    mode = "required" if given.type == "any" else given.type
    return ToolChoice(mode, None, not given.disable_parallel_tool_use, body.max_repeated_calls)


def _messages(input_message: InputMessage, path: str) -> Iterator[Message]:
    blocks = input_message.content
    for index, block in enumerate(blocks):
        if block.type not in _BLOCK_TYPES[input_message.role]:
            message = f"A message of the role '{input_message.role}' cannot hold a '{block.type}' block."
            raise ApiError(400, message, f"{path}.content[{index}].type")
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        has_failed = result.is_error or result.status == "failed"
        yield Message("tool", "Error: " * has_failed + result.content, call_id=result.tool_use_id)
    if len(blocks) > len(results) or not results:
        calls = tuple(Call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use")
        yield Message(input_message.role, _text(blocks), "\n".join(b.thinking for b in blocks if b.thinking), calls)


def _text(blocks: list[Block]) -> str:
    return "\n".join(block.text for block in blocks if block.type == "text")
