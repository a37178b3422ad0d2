"""From a Messages body to the internal request."""

import itertools
from collections.abc import Iterator
from functools import partial

from chat_templates.request import Call, JsonAnswer, Message, ToolChoice, TurnRequest
from server.config.settings import ApiSettings
from server.http.errors import ApiError
from server.protocols.anthropic.messages_reply import MessagesReply
from server.protocols.anthropic.messages_request import (
    TOOL_SEARCH_PREFIX,
    Block,
    InputMessage,
    MessagesRequest,
    is_billing_header,
)
from server.protocols.common.fields import SAMPLING_FIELDS, token_limit
from server.protocols.common.respond import TranslatedRequest
from server.protocols.common.tools import Catalog, by_unique_name
from server.service.prepare import GenerationSettings

_BLOCK_TYPES = {
    "system": {"text", "tool_addition", "tool_removal"},
    "user": {"text", "tool_result", "tool_addition", "tool_removal"},
    "assistant": {"text", "thinking", "redacted_thinking", "tool_use", "server_tool_result"},
}
_TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")


def translate_messages(body: MessagesRequest, settings: ApiSettings) -> TranslatedRequest:
    model_name, catalog = settings.resolve_model(body.model), _catalog(body)
    search_name = next((tool.name for tool in body.tools if tool.type.startswith(TOOL_SEARCH_PREFIX)), None)
    system = _text([b for b in body.system if not is_billing_header(b.text)])
    messages = [Message("system", system)] if system else []
    messages += [
        m for index, input_message in enumerate(body.messages) for m in _messages(input_message, f"messages[{index}]")
    ]
    if not messages:
        raise ApiError(400, "The messages hold nothing for the model to read.", "messages")
    is_prefill = messages[-1].role == "assistant" and not messages[-1].calls
    if is_prefill and body.output_format is not None:
        raise ApiError(400, "A last assistant message cannot be continued under a format.", "output_config.format")
    if is_prefill and not messages[-1].content and len(messages) > 1:
        is_prefill, messages = False, messages[:-1]
    request = TurnRequest(
        tuple(messages),
        catalog.tools,
        catalog.checked(_tool_choice(body)),
        JsonAnswer(body.output_format.json_schema) if body.output_format else None,
        stop_strings=tuple(filter(None, body.stop_sequences)),
        streams_arguments=body.stream and settings.eager_tool_arguments,
        template_options={"enable_thinking": body.thinking.type != "disabled"},
        reasoning_effort=body.effort,
        thinking_budget=body.thinking.budget_tokens,
        continues_last_message=is_prefill,
        on_conflict=body.on_conflict,
    )
    generation = GenerationSettings(body.given(SAMPLING_FIELDS), token_limit(body.max_tokens))
    new_reply = partial(MessagesReply, model_name, catalog, search_name)
    return TranslatedRequest(request, generation, body.stream, {"answer": "output_config.format"}, new_reply)


def _catalog(body: MessagesRequest) -> Catalog:
    """The declared tools, after the conversation's additions and removals."""
    declared = by_unique_name((f"tools[{i}].name", t.client_tool) for i, t in enumerate(body.tools) if t.client_tool)
    removed: set[str] = set()
    for block in (block for message in body.messages for block in message.content if block.type in _TOOL_CHANGE_TYPES):
        change = block.tool
        if change.definition and change.definition.client_tool:
            declared[change.definition.name] = change.definition.client_tool
        name = change.definition.name if change.definition else change.name
        (removed.add if block.type == "tool_removal" else removed.discard)(name)
    return Catalog({name: tool for name, tool in declared.items() if name not in removed})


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
    # The model never wrote a tool search, and reads of changed tools in the catalog.
    shown = [block for block in blocks if not block.is_tool_search and block.type not in _TOOL_CHANGE_TYPES]
    if not blocks:
        yield Message(input_message.role)
    if input_message.role == "user":  # results must follow their calls at once
        shown.sort(key=lambda block: block.type != "tool_result")
    for are_results, group in itertools.groupby(shown, lambda block: block.type.endswith("tool_result")):
        run = list(group)
        if are_results:
            yield from map(_result, run)
        else:
            calls = tuple(Call(block.id, block.name, block.input) for block in run if block.type == "tool_use")
            yield Message(input_message.role, _text(run), "\n".join(b.thinking for b in run if b.thinking), calls)


def _result(block: Block) -> Message:
    has_failed = block.is_error or block.status == "failed"
    return Message("tool", "Error: " * has_failed + block.content, call_id=block.tool_use_id)


def _text(blocks: list[Block]) -> str:
    return "\n".join(block.text for block in blocks if block.type == "text")
