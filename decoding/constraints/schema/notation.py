"""How values are spelled: as JSON, or as a call format writes a tool's arguments instead."""

import json
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from decoding.constraints.lark import literal
from decoding.constraints.schema.errors import SchemaError

BARE_KEY = r"[\w.$@-]+"
BARE_FREE_KEY = r"[A-Za-z0-9_.$@-]+"  # all of Unicode's letters would make the masks slow
PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
XML_KEY_START, XML_KEY_END, XML_VALUE_END, XML_END = "<parameter=", ">\n", "\n</parameter>\n", "</function>"

_json_text = json.JSONEncoder(ensure_ascii=False).encode
_ascii_text = json.JSONEncoder().encode


class Frame(NamedTuple):
    """What stands around a string's characters."""

    before: str
    after: str
    quote: str  # escaped as JSON escapes a double quote; without one, nothing is escaped
    is_bare: bool = False  # takes only what matches BARE_KEY

    @property
    def is_raw(self) -> bool:
        return not (self.quote or self.is_bare)

    def spell(self, text: str, is_ascii: bool = False) -> str:
        if self.quote:
            text = (_ascii_text if is_ascii else _json_text)(text)[1:-1]
        if self.quote == "'":
            text = text.replace('\\"', '"').replace("'", "\\'")
        return self.before + text + self.after


JSON_STRING = Frame('"', '"', '"')


@dataclass(frozen=True, eq=False)
class Level:
    """How a container and the scalars in it are written. Punctuation is given as Lark expressions."""

    strings: tuple[Frame, ...] = (JSON_STRING,)
    keys: tuple[Frame, ...] = (Frame('"', '": ', '"'),)
    braces: tuple[str, str] = ('"{"', '"}"')
    brackets: tuple[str, str] = ('"["', '"]"')
    comma: str = '", "'
    value_end: str = ""  # follows each value that is not a string
    has_python_words: bool = False

    def word(self, text: str) -> str:
        return f"{literal(text)} | {literal(PYTHON_WORDS[text])}" if self.has_python_words else literal(text)


class Notation(NamedTuple):
    top: Level  # the object that holds a tool's arguments
    nested: Level


def spellings(text: str, frames: tuple[Frame, ...]) -> list[str]:
    """In UTF-8, and with \\u escapes as some models write them. A key that can go bare does."""
    if frames[0].is_raw and f"\n{text}{frames[0].after}".find(frames[0].after) <= len(text):
        raise SchemaError(f"this model's call format cannot write a key or value that holds {frames[0].after!r}")
    is_bare = frames[0].is_bare and re.fullmatch(BARE_KEY, text) is not None
    forms = (False,) if text.isascii() else (False, True)
    spelled = [frame.spell(text, is_ascii) for frame in frames if frame.is_bare == is_bare for is_ascii in forms]
    return list(map(literal, dict.fromkeys(spelled)))


_JSON = Level()
_INDENTED = Level(
    braces=(r"/\{(\n {1,32})?/", r"/(\n {0,32})?\}/"),
    brackets=(r"/\[(\n {1,32})?/", r"/(\n {0,32})?\]/"),
    comma=r"/,( |\n {1,32})/",
)
_PYTHON = Level(
    strings=(JSON_STRING, Frame("'", "'", "'")),
    keys=(*_JSON.keys, Frame("'", "': ", "'")),
    has_python_words=True,
)
_KEYWORDS = replace(_PYTHON, keys=(Frame("", "=", "", is_bare=True), Frame('"', '"=', '"')), braces=("", '")"'))
_XML = Level(
    strings=(Frame("", XML_VALUE_END, ""),),
    keys=(Frame(XML_KEY_START, XML_KEY_END, ""),),
    braces=("", literal(XML_END)),
    comma="",
    value_end=literal(XML_VALUE_END),
    has_python_words=True,
)

JSON = Notation(_JSON, _JSON)
INDENTED_JSON = Notation(_INDENTED, _INDENTED)  # or on one line, as the model likes
PYTHON = Notation(_KEYWORDS, _PYTHON)  # a=1, b='x')
XML = Notation(_XML, _JSON)  # <parameter=a>\n1\n</parameter>\n</function>
