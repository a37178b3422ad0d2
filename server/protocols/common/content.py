"""A message's content, which may be a list of parts, as text."""

import base64
import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_TEXT_FIELDS = dict.fromkeys(["text", "input_text", "output_text", "reasoning_text"], "text") | {
    "refusal": "refusal",
    "tool_reference": "tool_name",
}
_TEXT_FILE = re.compile(r"data:(?:text/[^,]*|application/(?:json|xml)[^,]*);base64,(.*)", re.DOTALL)


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = str(part.get("type", "text")) if isinstance(part, dict) else "text"
        if kind not in _TEXT_FIELDS:
            raise ValueError(f"only text parts are supported, and this part's type is {kind!r}")
        text = part.get(_TEXT_FIELDS[kind]) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise ValueError(f"a text part needs a string in '{_TEXT_FIELDS[kind]}'")
        texts.append(text)
    return "\n".join(texts)


def _join_result(content: Any) -> Any:
    """A part that is not text becomes a note. A result stays in the history, so a 400 would fail every later turn."""
    return _join_parts(list(map(_as_text_part, content))) if isinstance(content, list) else content


def _as_text_part(part: Any) -> Any:
    match part:
        case {"type": "document", "source": {"data": str(text), "type": "text"} | {"content": str() | list() as text}}:
            return _join_result([part.get("title") or "", _join_result(text)]).lstrip("\n")
        case {"type": "search_result", "content": list(text)}:
            return _join_result([part.get("title") or "", part.get("source") or "", _join_result(text)])
        case {"type": "input_file", "file_data": str(url)} if found := _TEXT_FILE.fullmatch(url):
            return base64.b64decode(found[1] + "==").decode(errors="replace")  # some leave out the padding
        case {"type": str(kind)} if kind not in _TEXT_FIELDS:
            return f"[{kind.removeprefix('input_')} left out: this model reads only text]"
    return part


Content = Annotated[str, BeforeValidator(_join_parts)]
ToolOutput = Annotated[str, BeforeValidator(_join_result)]
