"""Reads arguments that the model wrote without a mask: they may be unfinished, and loosely spelled."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

Path = tuple[str | int, ...]

MISSING: Any = object()

_MAX_DEPTH = 100
_SPACE = re.compile(rb"(?:\s+|//[^\n]*)*+")  # comments included
_STRING = re.compile(rb"""(["'])((?:(?!\1)[^\\]|\\.?)*+)(\1?)""", re.DOTALL)
_BARE_KEY = re.compile(rb"""[^\s:=,"'\[\]{}()]+""")
_BARE_VALUE = re.compile(rb"[^\s,\]})]+?(?=[\s,\]})]|</|\Z)")
# An answer that is a bare number has no bracket to end it, and 1,000 must not be read as 1.
_BARE_ANSWER = re.compile(rb"[^\s,\]})]+(?:[, ][0-9]+)*")
_CALL_END_TAG = re.compile(rb"\s*</(?!parameter)")
_COMMA, _COLON = re.compile(rb"\s*,"), re.compile(rb"\s*[:=]")
_CLOSERS = {b"{": b"}", b"[": b"]", b"(": b")"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,5})?")
# Group 1 is one of JSON's own escapes. The rest is what JSON does not take as it stands.
_ESCAPE = re.compile(r"""(\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])|\\x([0-9a-fA-F]{2})|\\'|[\\"\x00-\x1f]""")


@dataclass(slots=True)
class Piece:
    """A bracket, a key, a scalar, or text that is none of these. Commas and whitespace lie between pieces."""

    kind: Literal["open", "close", "key", "scalar", "junk"]
    path: Path  # a key has the path of its value, and a bracket that of its container
    start: int
    stop: int
    value: Any = None  # a key's name; for a bracket, the container as far as it has been read
    literal: str = ""  # a key or a string as JSON, and anything else as it was written
    is_first: bool = False  # in its container, so that no comma precedes it
    is_complete: bool = True


class _EndOfTextError(Exception):
    """Nothing more can be read: the text ends, or goes on as junk."""


class Outline:
    """The pieces of a text, and the value that they make so far. Takes JSON and Python's literals."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.at = 0
        self.pieces: list[Piece] = []
        self.is_complete = False
        self.root: dict[str, Any] = {}  # holds the whole value under the key "", as a container holds a member

    @property
    def value(self) -> Any:
        return self.root.get("")

    @property
    def ends_in_junk(self) -> bool:
        return any(piece.kind == "junk" for piece in self.pieces[-1:])

    @property
    def ends_in_string(self) -> bool:
        return any(piece.literal.startswith('"') and not piece.is_complete for piece in self.pieces[-1:])

    def add_missing_closers(self, has_ended: bool) -> None:
        """A model that ends its call or its turn right after a whole value has only left out the brackets."""
        pieces = self.pieces[:-1] if self.ends_in_junk else self.pieces
        if self.is_complete or not pieces or pieces[-1].kind in ("open", "key") or not pieces[-1].is_complete:
            return
        path, rest, end = pieces[-1].path, self.text[pieces[-1].stop :], len(self.text)
        if _CALL_END_TAG.match(rest) if self.ends_in_junk else has_ended and not rest.strip():
            paths = (path[:depth] for depth in reversed(range(len(path))))
            self.pieces = pieces + [Piece("close", outer, end, end, value_at(self.value, outer)) for outer in paths]
            self.is_complete = True

    def read(self, read_all: Callable[[], None]) -> "Outline":
        with contextlib.suppress(_EndOfTextError):
            read_all()
            self.is_complete = True
        return self

    def read_value(self, path: Path, parent: Any) -> None:
        start, is_first = self.skip_space(), not parent
        if (bracket := self.text[start : start + 1]) in _CLOSERS and len(path) < _MAX_DEPTH:
            container: Any = {} if bracket == b"{" else []
            self.add(Piece("open", path, start, start + 1, container, is_first=is_first), parent)
            self.read_members(path, container, _CLOSERS[bracket])
        elif found := _STRING.match(self.text, start):
            self.add(_string("scalar", path, found, is_first), parent)
        elif found := (_BARE_VALUE if path else _BARE_ANSWER).match(self.text, start):
            self.add(self._bare_value(path, found, is_first), parent)
        else:
            self.end_with_junk(path)

    def read_members(self, path: Path, container: Any, closer: bytes) -> None:
        has_comma = True
        while not self.text.startswith(closer, start := self.skip_space()):
            if not has_comma:
                self.end_with_junk(path)
            step = self._read_key(path, is_first=not container) if isinstance(container, dict) else len(container)
            self.read_value((*path, step), container)
            has_comma = self.take(_COMMA) is not None
        self.add(Piece("close", path, start, start + len(closer), container))

    def add(self, piece: Piece, parent: Any = None) -> None:
        """Of a key that comes twice, the first value is kept."""
        self.pieces.append(piece)
        self.at = piece.stop
        if isinstance(parent, list):
            parent.append(piece.value)
        elif parent is not None:
            parent.setdefault(piece.path[-1] if piece.path else "", piece.value)
        if piece.kind == "junk" or not piece.is_complete:
            raise _EndOfTextError

    def take(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def skip_space(self) -> int:
        self.take(_SPACE)
        if self.at == len(self.text):
            raise _EndOfTextError
        return self.at

    def end_with_junk(self, path: Path) -> None:
        text = self.text[self.at :].decode(errors="replace")
        self.add(Piece("junk", path, self.at, len(self.text), text, text))

    def _read_key(self, path: Path, is_first: bool) -> str:
        start = self.at
        if found := self.take(_STRING):
            key = _string("key", path, found, is_first)
        elif found := self.take(_BARE_KEY):
            name = found[0].decode(errors="replace")
            key = Piece("key", path, start, self.at, name, json.dumps(name, ensure_ascii=False), is_first)
        if found is None or not self.take(_COLON):
            if found is not None:
                self.skip_space()  # the colon may yet come
            self.at = start
            self.end_with_junk(path)
        key.path, key.stop = (*path, key.value), self.at
        self.add(key)
        return key.value

    def _bare_value(self, path: Path, found: re.Match[bytes], is_first: bool) -> Piece:
        literal = found[0].decode(errors="replace")
        may_go_on = self.text[found.end() : found.end() + 2] in ((b"",) if path else (b"", b",", b" "))
        piece = Piece("scalar", path, *found.span(), literal, literal, is_first, is_complete=not may_go_on)
        if literal.lower() in _WORDS:
            piece.value = _WORDS[literal.lower()]
        elif (number := read_number(literal)) is not None:
            piece.value = number
        elif piece.is_complete:
            piece.kind = "junk"
        return piece


def value_at(value: Any, path: Path) -> Any:
    """MISSING if there is none."""
    try:
        for step in path:
            value = value[int(step) if isinstance(value, list) else step]
    except (LookupError, TypeError, ValueError):
        return MISSING
    return value


def read_number(literal: str) -> int | float | None:
    if not _NUMBER.fullmatch(literal) or not math.isfinite(float(literal)):
        return None
    return float(literal) if re.search("[.eE]", literal) else int(Decimal(literal))


def _string(kind: Literal["key", "scalar"], path: Path, found: re.Match[bytes], is_first: bool) -> Piece:
    """Valid escapes stay as they were written, as that text may have been sent."""

    def as_json(escape: re.Match[str]) -> str:
        if escape[2]:
            return f"\\u00{escape[2]}"
        return escape[1] or ("'" if escape[0] == "\\'" else json.dumps(escape[0])[1:-1])

    literal = '"' + _ESCAPE.sub(as_json, found[2].decode(errors="replace")) + '"'
    value = json.loads(literal).encode(errors="replace").decode()  # without lone surrogates
    return Piece(kind, path, *found.span(), value, literal, is_first, bool(found[3]))
