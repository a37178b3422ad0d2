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
_USER, _ASSISTANT = {"role": "user", "content": "probe_question"}, {"role": "assistant", "content": "probe_said"}
_SYSTEM = {"role": "system", "content": "probe_system"}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": _ID}


def _calling(*names: str, text: str = "") -> Json:
    calls = [{"id": _ID, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}} for name in names]
    return {"role": "assistant", "content": text, "tool_calls": calls}


@dataclass(frozen=True)
class TemplateTraits:
    call_format: CallFormat
    form: Form  # the spelling for past calls that the template cannot write itself
    shows_tools: bool  # it lists the tools, and asks for calls in `call_format`
    shows_calls: bool
    shows_parallel_calls: bool
    shows_text_beside_calls: bool
    needs_user_first: bool  # or it drops the tools, or the calls before the first user message
    shows_results: bool  # even after an assistant message without `tool_calls`
    shows_system: bool
    shows_system_in_any_turn: bool  # also when the conversation does not end in a user message
    shows_late_system: bool
    efforts: tuple[str, ...]  # the values of `reasoning_effort` that it takes


def find_traits(probe: Probe, source: str, format_name: str | None) -> TemplateTraits:
    with_call = probe([_USER, _calling(_NAME), _RESULT], _TOOLS, {})
    knows_tools = "probe_description" in with_call
    native = _native_form(with_call) if knows_tools else None
    call_format = FORMATS[format_name] if format_name else native[0] if native else _likely_format(source)
    form = native[1] if native and native[0] is call_format else None

    def shows(text: str, *messages: Json, tools: list[Json] | None = _TOOLS if form else None) -> bool:
        return text in probe(list(messages), tools, {})

    def always_shows(text: str, *messages: Json) -> bool:
        return shows(text, *messages) and shows(text, *messages, tools=None)

    drops_lone_system = bool(lone := probe([_SYSTEM], None, {})) and "probe_system" not in lone
    return TemplateTraits(
        call_format,
        form or call_format.forms[0],
        shows_tools=form is not None,
        shows_calls=form is not None and any(head in with_call for head in _call_prefixes(form)),
        shows_parallel_calls=shows("probe_other", _USER, _calling(_NAME, "probe_other"), _RESULT, _RESULT),
        shows_text_beside_calls=shows(
            "probe_said", _USER, _calling(_NAME, text="probe_said"), _RESULT, _ASSISTANT | {"content": "."}, _USER
        ),
        needs_user_first=not (shows(_NAME, _SYSTEM) and shows("probe_other", _calling("probe_other"), _RESULT, _USER)),
        shows_results=knows_tools and shows("probe_result", _USER, _ASSISTANT, _RESULT),
        shows_system=always_shows("probe_system", _SYSTEM, _USER),
        shows_system_in_any_turn=always_shows("probe_system", _SYSTEM, _USER, _ASSISTANT) and not drops_lone_system,
        shows_late_system=always_shows("probe_system", _USER, _ASSISTANT, _SYSTEM, _USER),
        efforts=tuple(effort for effort in EFFORTS if probe([_USER], None, {"reasoning_effort": effort})),
    )


def reply_opening(probe: Probe) -> str:
    """What a past reply has between the generation prompt and its text, such as gpt-oss's channel."""
    asked, answered = probe([_USER], None, {}), probe([_USER, _ASSISTANT, _USER], None, {})
    return answered[len(asked) : answered.find("probe_said")] if asked and answered.startswith(asked) else ""


def _native_form(prompt: str) -> tuple[CallFormat, Form] | None:
    """The form in which the prompt shows the call. Failing that, the one that its instructions spell out."""
    forms = [(call_format, form) for call_format in FORMATS.values() for form in call_format.forms]
    shown = [pair for pair in forms if _call_prefixes(pair[1])[0] in prompt]
    shown += [pair for pair in forms if pair[1].has_marker and any(head in prompt for head in _call_prefixes(pair[1]))]
    described = [
        (f, form) for f, form in forms if form.before_name[0] and form.openers[0] + form.before_name[0] in prompt
    ]
    return next(iter(shown + described), None)


def _call_prefixes(form: Form) -> list[str]:
    """The probe's call, up to the end of its arguments, in each of the form's spellings."""
    name, arguments = form.name.format(_NAME), form.syntax.write(_ARGUMENTS)
    return [
        form.openers[0] + before + name + after.replace(CALL_ID, _ID) + arguments
        for before in form.before_name
        for after in form.after_name
    ]


def _likely_format(source: str) -> CallFormat:
    """For a template that shows no calls: the format that its model family was trained on, or adopted later."""
    hints = {"<|start_header_id|>": "llama3", "named SmolLM": "hermes-array"}
    return FORMATS[next((name for hint, name in hints.items() if hint in source), "hermes")]
