"""Finds out, by rendering small conversations, what a chat template shows and what it silently drops."""

from collections.abc import Callable
from dataclasses import dataclass

from chat_templates.formats import FORMATS
from chat_templates.formats.description import CALL_ID, CallFormat, Form
from chat_templates.prompt.messages import Json

# From messages, tools and options to a prompt. Empty if the template refuses them.
Probe = Callable[[list[Json], list[Json] | None, Json], str]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_NAME, _ARGUMENTS, _ID = "probe_tool", {"a": 1}, "probe0001"
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "probe_description", "parameters": _SCHEMA}}]
_USER, _SAID = {"role": "user", "content": "probe_question"}, {"role": "assistant", "content": "probe_said"}
_SYSTEM = {"role": "system", "content": "probe_system"}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": _ID}


def _calling(*names: str, text: str = "") -> Json:
    calls = [{"id": _ID, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}} for name in names]
    return {"role": "assistant", "content": text, "tool_calls": calls}


@dataclass(frozen=True)
class TemplateTraits:
    call_format: CallFormat
    form: Form  # in which we write past calls, where the template cannot
    shows_tools: bool  # and asks for calls in this format
    shows_calls: bool
    shows_parallel_calls: bool
    shows_text_beside_calls: bool
    needs_user_first: bool  # or it drops the tools, or the calls before the first user message
    shows_results: bool  # also after calls that we wrote
    shows_system: bool
    shows_system_in_any_turn: bool  # also when the conversation does not end in a user message
    shows_late_system: bool
    efforts: tuple[str, ...]  # the values of `reasoning_effort` that it takes


def find_traits(probe: Probe, source: str, format_name: str | None) -> TemplateTraits:
    with_call = probe([_USER, _calling(_NAME), _RESULT], _TOOLS, {})
    knows_tools = "probe_description" in with_call
    spoken = _spoken_form(with_call) if knows_tools else None
    call_format = FORMATS[format_name] if format_name else spoken[0] if spoken else _likely_format(source)
    form = spoken[1] if spoken and spoken[0] is call_format else None

    def shows(text: str, *messages: Json, tools: list[Json] | None = _TOOLS if form else None) -> bool:
        return text in probe(list(messages), tools, {})

    def always_shows(text: str, *messages: Json) -> bool:
        return shows(text, *messages) and shows(text, *messages, tools=None)

    drops_lone_system = bool(lone := probe([_SYSTEM], None, {})) and "probe_system" not in lone
    return TemplateTraits(
        call_format,
        form or call_format.forms[0],
        shows_tools=form is not None,
        shows_calls=form is not None and any(head in with_call for head in _heads(form)),
        shows_parallel_calls=shows("probe_other", _USER, _calling(_NAME, "probe_other"), _RESULT, _RESULT),
        shows_text_beside_calls=shows(
            "probe_said", _USER, _calling(_NAME, text="probe_said"), _RESULT, _SAID | {"content": "."}, _USER
        ),
        needs_user_first=not (shows(_NAME, _SYSTEM) and shows("probe_other", _calling("probe_other"), _RESULT, _USER)),
        shows_results=knows_tools and shows("probe_result", _USER, _SAID, _RESULT),
        shows_system=always_shows("probe_system", _SYSTEM, _USER),
        shows_system_in_any_turn=always_shows("probe_system", _SYSTEM, _USER, _SAID) and not drops_lone_system,
        shows_late_system=always_shows("probe_system", _USER, _SAID, _SYSTEM, _USER),
        efforts=tuple(effort for effort in EFFORTS if probe([_USER], None, {"reasoning_effort": effort})),
    )


def reply_opening(probe: Probe) -> str:
    """What a past reply has between the generation prompt and its text, such as gpt-oss's channel."""
    asked, answered = probe([_USER], None, {}), probe([_USER, _SAID, _USER], None, {})
    return answered[len(asked) : answered.find("probe_said")] if asked and answered.startswith(asked) else ""


def _spoken_form(prompt: str) -> tuple[CallFormat, Form] | None:
    """The form in which the prompt shows the call. Failing that, the one that its instructions spell out."""
    forms = [(call_format, form) for call_format in FORMATS.values() for form in call_format.forms]
    shown = [pair for pair in forms if _heads(pair[1])[0] in prompt]
    shown += [pair for pair in forms if pair[1].has_marker and any(head in prompt for head in _heads(pair[1]))]
    taught = [(f, form) for f, form in forms if form.before_name[0] and form.openers[0] + form.before_name[0] in prompt]
    return next(iter(shown + taught), None)


def _heads(form: Form) -> list[str]:
    """The probe's call, up to the end of its arguments, in each of the form's spellings."""
    name, arguments = form.name.format(_NAME), form.syntax.write(_ARGUMENTS)
    return [
        form.openers[0] + before + name + after.replace(CALL_ID, _ID) + arguments
        for before in form.before_name
        for after in form.after_name
    ]


def _likely_format(source: str) -> CallFormat:
    """For a template that shows no calls, what its family learned or went on to use."""
    hints = {"<|start_header_id|>": "llama3", "named SmolLM": "hermes-array"}
    return FORMATS[next((name for hint, name in hints.items() if hint in source), "hermes")]
