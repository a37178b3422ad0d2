"""A message's content, which may be a list of parts, as text."""

import base64
import json
import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_TEXT_FIELDS = dict.fromkeys(["text", "input_text", "output_text", "reasoning_text", "summary_text"], "text") | {
    "refusal": "refusal",
    "tool_reference": "tool_name",
}
_REASONING_TYPES = ("thinking", "reasoning", "redacted_thinking")
# Some clients repeat an assistant message's `tool_calls` among its parts.
_CALL_TYPES = ("tool_use", "tool_call", "tool-call", "function_call")
_TEXT_FILE = re.compile(r"data:(?:text/[^,]*|application/(?:json|xml)[^,]*);base64,(.*)", re.DOTALL)


def content_text(content: Any) -> Any:
    """Refuses a part that the model cannot read. Anything but a list is left for pydantic to judge."""
    return _joined(content, is_lenient=False) if isinstance(content, list) else content


def result_text(content: Any) -> str:
    """A part that the model cannot read becomes a note: a result stays in the history, so a 400 would recur."""
    return _joined(content if isinstance(content, list) else [content], is_lenient=True)


def assistant_texts(parts: list[Any], has_calls: bool) -> tuple[str, str]:
    """A past assistant message's content, and its reasoning."""
    content, reasoning = [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _REASONING_TYPES:
            texts = [part.get(field) for field in ("thinking", "reasoning", "text", "content", "summary")]
            reasoning += [result_text(text) for text in texts if text][:1]
        elif not (has_calls and kind in _CALL_TYPES):
            content.append(part)
    return result_text(content), "\n".join(reasoning)


def _joined(parts: list[Any], is_lenient: bool) -> str:
    return "\n".join([_part_text(part, is_lenient) for part in parts])


def _part_text(part: Any, is_lenient: bool) -> str:
    match part:
        case str():
            return part
        case {"type": str(kind)} if isinstance(text := part.get(_TEXT_FIELDS.get(kind)), str):
            return text
        case {"text": str(text)} if "type" not in part:
            return text
        case {"type": "document", "source": {"data": str(text), "type": "text"} | {"content": str() | list() as text}}:
            return _lines([part.get("title"), part.get("context"), text], is_lenient)
        case {"type": "search_result" | "web_search_result" | "web_fetch_result"}:
            return _lines([part.get(field) for field in ("title", "source", "url", "content")], is_lenient)
        case {"file_data": str(url)} | {"file": {"file_data": str(url)}} if found := _TEXT_FILE.fullmatch(url):
            try:
                return base64.b64decode(found[1] + "==").decode(errors="replace")  # some leave out the padding
            except ValueError:
                if not is_lenient:
                    raise ValueError("a file's data is not valid base64") from None
                return "[file left out: its data is not valid base64]"
        case {"type": str(kind)} if kind in _TEXT_FIELDS and not is_lenient:
            raise ValueError(f"a text part needs a string in '{_TEXT_FIELDS[kind]}'")
        case {"type": kind} if not is_lenient:
            raise ValueError(f"this model reads only text, and this part of the type {kind!r} has none")
        case _ if not is_lenient:
            raise ValueError("a part needs a 'type'")
        case {"type": str(kind)} if re.search("image|audio|video|file|document|screenshot|resource", kind):
            return f"[{kind.removeprefix('input_').removesuffix('_url')} left out: this model reads only text]"
        case dict():  # data, such as the output of code that a vendor ran
            part = {key: value for key, value in part.items() if not key.startswith("encrypted_")}
    return json.dumps(part, ensure_ascii=False)


def _lines(fields: list[Any], is_lenient: bool) -> str:
    return "\n".join(_joined(field if isinstance(field, list) else [field], is_lenient) for field in fields if field)


Content = Annotated[str, BeforeValidator(content_text)]
ToolOutput = Annotated[str, BeforeValidator(result_text)]
