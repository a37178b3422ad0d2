"""Fits a conversation to one template, so that the template drops none of it.

Users' text has been escaped by now, so the markers written here become tokens.
"""

import hashlib

from chat_templates.formats.arguments.as_json import write_json
from chat_templates.prompt.messages import Json
from chat_templates.prompt.template_probes import TemplateTraits

# The text of a message that is added only because a template requires one. Some refuse an empty message.
_FILLER = "..."


def tool_instructions(tools: list[Json], traits: TemplateTraits) -> str:
    """The built-in prompt, for a template that does not show tools."""
    example = traits.form.write([("tool_name", {"parameter_name": "its value"})])
    return traits.call_format.instructions([write_json(tool) for tool in tools], example)


def with_instructions(messages: list[Json], instructions: str) -> list[Json]:
    system = messages[:1] if messages[0]["role"] == "system" else []
    content = "\n\n".join([*(message["content"] for message in system), instructions])
    return [{"role": "system", "content": content}, *messages[len(system) :]]


def fit_to_template(messages: list[Json], has_tools: bool, traits: TemplateTraits) -> list[Json]:
    """Whatever the template would drop is written into a message that it shows."""
    if traits.shows_tools and traits.needs_user_first and (has_tools or any("tool_calls" in m for m in messages)):
        start = int(messages[0]["role"] == "system")
        if [message["role"] for message in messages[start : start + 1]] != ["user"]:
            messages = [*messages[:start], {"role": "user", "content": _FILLER}, *messages[start:]]
    turns: list[list[Json]] = []
    for index, message in enumerate(messages):
        if message["role"] == "system":
            is_shown = traits.shows_system if messages[-1]["role"] == "user" else traits.shows_system_in_any_turn
            if not (traits.shows_late_system if index else is_shown):
                message = message | {"role": "user"}
        elif message["role"] == "tool" and not traits.shows_results:
            message = _as_user(message)
        elif "tool_calls" in message and not _is_shown_whole(message, traits):
            message = _with_written_calls(message, traits)
        if index and message["role"] == turns[-1][0]["role"] == "user" != messages[index - 1]["role"]:
            turns[-1].append(message)
        else:
            turns.append([message])
    return list(map(_merged, turns))


def in_strict_order(messages: list[Json]) -> list[Json]:
    """Reshapes a conversation that the template has refused, as the strictest templates require.

    The user comes first, user and assistant alternate apart from calls and results, and ids have nine characters.
    """
    turns = [messages[:1]] if messages[0]["role"] == "system" else []
    last_turn_role = "assistant"
    for message in messages[len(turns) :]:
        last = turns[-1][0] if turns else {"role": "system"}
        follows_calls = last["role"] == "tool" or "tool_calls" in last
        if message["role"] == "system" or (message["role"] == "tool" and not follows_calls):
            message = _as_user(message)
        role = message["role"]
        if role == "tool":
            turns.append([message | {"tool_call_id": _short_id(message["tool_call_id"])}])
        elif "tool_calls" in message:
            if last["role"] == "system":
                last_turn_role = "user"
                turns.append([{"role": "user", "content": _FILLER}])
            turns.append([message | {"tool_calls": [c | {"id": _short_id(c["id"])} for c in message["tool_calls"]]}])
        elif last["role"] == role and not follows_calls:
            turns[-1].append(message)
        else:
            if role == last_turn_role:
                turns.append([{"role": "assistant" if role == "user" else "user", "content": _FILLER}])
            turns.append([message | {"content": message["content"] or _FILLER}])
            last_turn_role = role
    if turns[-1][0]["role"] == "system":
        turns.append([{"role": "user", "content": _FILLER}])
    return list(map(_merged, turns))


def _is_shown_whole(message: Json, traits: TemplateTraits) -> bool:
    shows_all_calls = traits.shows_calls and (traits.shows_parallel_calls or len(message["tool_calls"]) == 1)
    return shows_all_calls and (traits.shows_text_beside_calls or not message["content"].strip())


def _with_written_calls(message: Json, traits: TemplateTraits) -> Json:
    calls = traits.form.write([(c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"].strip(), calls]))}


def _as_user(message: Json) -> Json:
    is_result = message["role"] == "tool"
    content = f"<tool_response>\n{message['content']}\n</tool_response>" if is_result else message["content"]
    return {"role": "user", "content": content}


def _merged(messages: list[Json]) -> Json:
    if len(messages) == 1:
        return messages[0]
    fields = {key: value for message in messages for key, value in message.items()}
    return fields | {"content": "\n\n".join(message["content"] for message in messages)}


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
