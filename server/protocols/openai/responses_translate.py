"""From a Responses body to the internal request."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from chat_templates.request import Call, JsonAnswer, Message, Tool, ToolChoice, TurnRequest
from server.config.settings import ApiSettings
from server.http.errors import ApiError
from server.protocols.common.fields import SamplingFields, checked_choice, function_tool, unique_tools
from server.protocols.common.respond import TranslatedRequest
from server.protocols.openai.responses_reply import ResponsesReply, ToolLabel
from server.protocols.openai.responses_request import InputItem, ResponsesRequest, ResponsesTool, TextFormat
from server.service.prepare import GenerationSettings

# No index for a schema: namespaces and skipped tools shift them, and the message names the tool.
_PARAMS = {"messages": "input", "answer": "text.format"}


def translate_responses(body: ResponsesRequest, settings: ApiSettings) -> TranslatedRequest:
    model_name = settings.resolve_model(body.model)
    found = list(_find_tools(body.tools, "tools", None))
    tools = unique_tools((path, tool) for path, tool, _ in found)
    request = TurnRequest(
        _messages(body),
        tools,
        checked_choice(replace(_tool_choice(body), max_repeats=body.max_repeated_calls), tools),
        _answer(body.text.format),
        streams_arguments=body.stream and settings.eager_tool_arguments,
        reasoning_effort=body.reasoning.effort,
        on_conflict=body.on_conflict,
    )
    generation = GenerationSettings(
        body.model_dump(include={*SamplingFields.model_fields}, exclude_none=True), body.max_output_tokens
    )
    labels = {tool.name: label for _, tool, label in found}
    return TranslatedRequest(
        request, generation, body.stream, _PARAMS, partial(ResponsesReply, body, model_name, labels)
    )


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != name else name


def _find_tools(
    tools: list[ResponsesTool], path: str, group: ResponsesTool | None
) -> Iterator[tuple[str, Tool, ToolLabel]]:
    for index, tool in enumerate(tools):
        if tool.type not in ("function", "custom", "namespace"):
            continue
        if tool.name is None or (group and tool.type == "namespace"):
            cause = "A namespace cannot hold another" if tool.name else "A tool needs a 'name' beside its 'type'"
            raise ApiError(400, f"{cause}.", f"{path}[{index}].name")
        if tool.type == "namespace":
            yield from _find_tools(tool.tools, f"{path}[{index}].tools", tool)
            continue
        # As at OpenAI, a deferred function outside any namespace is called in one of its own name.
        namespace = group.name if group else tool.name if tool.defer_loading and tool.type == "function" else None
        label = ToolLabel(tool.name, namespace, is_custom=tool.type == "custom")
        description = "\n".join(filter(None, [group.description if group else None, tool.description]))
        made = function_tool(_flat_name(label.namespace, tool.name), description, tool.parameters, tool.strict)
        yield f"{path}[{index}].name", _as_custom_tool(made, tool) if label.is_custom else made, label


def _as_custom_tool(tool: Tool, given: ResponsesTool) -> Tool:
    """A custom tool is a function of one string."""
    text, grammar = {"type": "string"}, None
    if given.format.type == "grammar" and given.format.syntax == "regex":
        text["pattern"] = f"^(?:{given.format.definition})$"
    elif given.format.type == "grammar":
        grammar = given.format.definition
        text["description"] = f"Text in this Lark grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return replace(tool, parameters=parameters, input_grammar=grammar)


def _tool_choice(body: ResponsesRequest) -> ToolChoice:
    given = body.tool_choice
    if given.type == "function" or given.type == "custom":
        return ToolChoice("required", (_flat_name(given.namespace, given.name),), is_parallel=False)
    if given.type == "allowed_tools":
        names = tuple(_flat_name(tool.namespace, tool.name) for tool in given.tools if tool.name)
        return ToolChoice(given.mode, names, body.parallel_tool_calls)
    return ToolChoice(given.type, None, body.parallel_tool_calls)


def _answer(given: TextFormat) -> JsonAnswer | None:
    if given.type == "json_schema" and given.json_schema is None:
        raise ApiError(400, "The type 'json_schema' needs the field 'schema'.", "text.format.schema")
    return None if given.type == "text" else JsonAnswer(given.json_schema, given.description, given.strict)


def _messages(body: ResponsesRequest) -> tuple[Message, ...]:
    """Consecutive assistant items become one message."""
    messages = [Message("system", body.instructions)] if body.instructions else []
    items = (_message(item, f"input[{index}]") for index, item in enumerate(body.input))
    for role, group in itertools.groupby(items, lambda message: message.role):
        run = list(group)
        messages += [_merged(run)] if role == "assistant" else run
    if not messages:
        raise ApiError(400, "A request needs 'input'.", "input")
    return tuple(messages)


def _merged(parts: list[Message]) -> Message:
    content = "\n".join(part.content for part in parts if part.content)
    reasoning = "\n".join(part.reasoning for part in parts if part.reasoning)
    return Message("assistant", content, reasoning, tuple(call for part in parts for call in part.calls))


def _message(item: InputItem, path: str) -> Message:
    if item.type == "message":
        if item.role is None:
            raise ApiError(400, "An input item needs a 'role' or a 'type'.", f"{path}.role")
        return Message("system" if item.role == "developer" else item.role, item.content)
    if item.type == "reasoning":
        return Message("assistant", reasoning=item.content or "\n".join(part.text for part in item.summary))
    if item.type.endswith("_output"):
        return Message("tool", item.output, call_id=item.call_id)
    arguments = item.arguments if item.type == "function_call" else json.dumps({"input": item.input})
    return Message("assistant", calls=(Call(item.call_id, _flat_name(item.namespace, item.name), arguments),))
