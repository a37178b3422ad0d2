"""Hermes calls, as Qwen, Hermes and Granite models write them:

<tool_call>
{"name": "get_weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Mapping
from typing import NamedTuple

from chat_templates.markers import Marker
from decoding.constraints.writer import GrammarWriter
from decoding.vocabulary import Vocabulary

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_BEFORE_NAME, _AFTER_NAME, _AFTER_ARGUMENTS = '\n{"name": "', '", "arguments": ', "}\n"


class CallParts(NamedTuple):
    name: str
    arguments: slice  # of the text after the opener
    end: int | None  # None while the call is unfinished; `arguments` is then the part that is certain


class HermesFormat:
    name = "hermes"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.opener = Marker.find(_OPENER, vocabulary)
        self.closer = Marker.find(_CLOSER, vocabulary)

    @staticmethod
    def write(name: str, arguments: str) -> str:
        return f"{_OPENER}{_BEFORE_NAME}{name}{_AFTER_NAME}{arguments}{_AFTER_ARGUMENTS}{_CLOSER}"

    def grammar(self, writer: GrammarWriter, arguments_by_name: Mapping[str, str]) -> str:
        """An expression for all that follows the opener, given one for each tool's arguments."""
        literal = writer.literal
        tools = " | ".join(f"{literal(name + _AFTER_NAME)} {rule}" for name, rule in arguments_by_name.items())
        return f"{literal(_BEFORE_NAME)} ({tools}) {literal(_AFTER_ARGUMENTS)} {self.closer.write(writer)}"

    def read(self, text: bytearray) -> CallParts | None:
        """Split what has followed the opener so far. None until the name is known."""
        name_end = text.find(_AFTER_NAME.encode())
        if name_end < 0:
            return None
        name, start = text[len(_BEFORE_NAME) : name_end].decode(), name_end + len(_AFTER_NAME)
        # The grammar keeps raw newlines out of arguments, so a closing tag inside a string cannot mislead this.
        newline = text.find(b"\n", start)
        if newline < 0:
            return CallParts(name, slice(start, max(start, len(text) - 1)), None)
        end = newline + 1 + len(self.closer.spelling)
        return CallParts(name, slice(start, newline - 1), end if len(text) >= end else None)
