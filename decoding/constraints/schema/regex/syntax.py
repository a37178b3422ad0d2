"""Parses ECMA-262 patterns, with the loose spellings that browsers and Python allow."""

import re
from dataclasses import dataclass

from decoding.constraints.schema.regex import charsets
from decoding.constraints.schema.regex.charsets import CharSet


class PatternError(Exception):
    """The pattern is malformed, or uses syntax that is not read here."""


@dataclass(frozen=True)
class Chars:
    """One character of a set."""

    members: CharSet

    def inverted(self) -> "Chars":
        return Chars(charsets.complement(self.members))


@dataclass(frozen=True)
class Group:
    branches: tuple[tuple["Item", ...], ...]


@dataclass(frozen=True)
class Repeat:
    item: "Item"
    low: int
    high: int | None


@dataclass(frozen=True)
class Anchor:
    is_start: bool


@dataclass(frozen=True)
class Lookahead:
    group: Group
    is_negative: bool


@dataclass(frozen=True)
class Opaque:
    """Something that no regular language here expresses. `wider` matches at least as much."""

    wider: "Item"


Item = Chars | Group | Repeat | Anchor | Lookahead | Opaque

ANY_CHAR = Chars(charsets.EVERYTHING)
EMPTY = Group(((),))
_DOT = Chars(charsets.of("\n\r\u2028\u2029")).inverted()
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,9})(,([0-9]{0,9}))?\})\??")
_GROUP_KIND = re.compile(r"\?(?:[:=!]|<[=!]|P?<\w+>)")
_CODE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|u\{([0-9a-fA-F]{1,5})\}")
_PROPERTY = re.compile(r"([pP])\{([^}]+)\}")
_BACKREFERENCE = re.compile(r"[1-9][0-9]*|k<\w+>")
_MAX_DEPTH = 40


def parse(pattern: str) -> Group:
    return _Parser(pattern).parse()


def respell(pattern: str) -> str:
    r"""The same pattern in strict syntax: `[\w-.]` becomes `[\w\-.]`, and a stray `{` is escaped."""
    parser = _Parser(pattern)
    parser.parse()
    for start, end, text in reversed(parser.repairs):
        pattern = pattern[:start] + text + pattern[end:]
    return pattern


def _single(char: str) -> Chars:
    return Chars(charsets.of(char))


def _code_of(item: Item) -> int | None:
    if isinstance(item, Chars) and len(item.members) == 1 and item.members[0][0] == item.members[0][1]:
        return item.members[0][0]
    return None


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.repairs: list[tuple[int, int, str]] = []
        self._text = pattern
        self._at = 0

    def parse(self) -> Group:
        group = self._group(0)
        if self._at < len(self._text):
            raise PatternError("unbalanced parenthesis")
        return group

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _next(self) -> str:
        if not (char := self._peek()):
            raise PatternError("unexpected end")
        self._at += 1
        return char

    def _skip(self, char: str) -> bool:
        found = self._peek() == char
        self._at += found
        return found

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if match := syntax.match(self._text, self._at):
            self._at = match.end()
        return match

    def _repair(self, num_chars: int, text: str) -> None:
        self.repairs.append((self._at - num_chars, self._at, text))

    def _group(self, depth: int) -> Group:
        if depth > _MAX_DEPTH:
            raise PatternError("groups nest too deeply")
        branches: list[list[Item]] = [[]]
        while self._peek() not in ("", ")"):
            if self._skip("|"):
                branches.append([])
            else:
                branches[-1].append(self._quantified(self._atom(depth)))
        return Group(tuple(map(tuple, branches)))

    def _quantified(self, item: Item) -> Item:
        if not (match := self._match(_QUANTIFIER)):
            return item
        sign, low, comma, high = match.groups()
        if sign:
            return Repeat(item, int(sign == "+"), 1 if sign == "?" else None)
        if high and int(high) < int(low):
            raise PatternError("repeat counts out of order")
        return Repeat(item, int(low), int(high) if high else None if comma else int(low))

    def _atom(self, depth: int) -> Item:
        char = self._next()
        if char == "(":
            kind = match[0] if (match := self._match(_GROUP_KIND)) else ""
            group = self._group(depth + 1)
            self._next()
            if kind in ("?=", "?!"):
                return Lookahead(group, kind == "?!")
            return Opaque(EMPTY) if kind in ("?<=", "?<!") else group
        if char == "[":
            return self._class()
        if char == "\\":
            return self._escape()
        if char in "^$":
            return Anchor(char == "^")
        if char in "*+?":
            raise PatternError("nothing to repeat")
        if char in "{}]":
            self._repair(1, "\\" + char)
        return _DOT if char == "." else _single(char)

    def _escape(self) -> Item:
        if self._match(_BACKREFERENCE):
            return Opaque(Repeat(ANY_CHAR, 0, None))
        if self._skip("b") or self._skip("B"):
            return Opaque(EMPTY)
        if self._peek() in ("A", "Z", "z"):
            is_start = self._next() == "A"
            self._repair(2, "^" if is_start else "$")
            return Anchor(is_start)
        return self._escaped_chars()

    def _escaped_chars(self) -> Chars | Opaque:
        if match := self._match(_CODE):
            code = int(match[match.lastindex or 0], 16)
            return _single(chr(code))
        if match := self._match(_PROPERTY):
            # Opaque even where the category is known: Unicode versions differ between libraries.
            if (chars := charsets.categories().get(match[2])) is None:
                return Opaque(ANY_CHAR)
            return Opaque(Chars(chars) if match[1] == "p" else Chars(chars).inverted())
        char = self._next()
        if char in "dwsDWS":
            known = Chars(charsets.ECMA_CLASSES[char.lower()])
            return known if char.islower() else known.inverted()
        if char in _CONTROLS:
            return _single(_CONTROLS[char])
        if char.isascii() and char.isalnum():
            raise PatternError(f"unknown escape \\{char}")
        if char not in r"^$\.*+?()[]{}|/-":
            self._repair(2, char)
        return _single(char)

    def _class_member(self) -> Chars | Opaque:
        char = self._next()
        return self._escaped_chars() if char == "\\" else _single(char)

    def _class(self) -> Item:
        is_negated = self._skip("^")
        members: list[Item] = []
        while not self._skip("]"):
            members.append(self._class_member())
            if self._peek() != "-" or self._text.startswith("-]", self._at):
                continue
            dash, num_repairs = self._at, len(self.repairs)
            self._next()
            last = self._class_member()
            low, high = _code_of(members[-1]), _code_of(last)
            if low is None or high is None:
                self.repairs.insert(num_repairs, (dash, dash + 1, r"\-"))
                members += [_single("-"), last]
            elif low > high:
                raise PatternError("range out of order")
            else:
                members[-1] = Chars(((low, high),))
        sets = [m.wider if isinstance(m, Opaque) else m for m in members]
        known = [s for s in sets if isinstance(s, Chars) and not (is_negated and s is ANY_CHAR)]
        chars = Chars(charsets.union(r for s in known for r in s.members))
        chars = chars.inverted() if is_negated else chars
        return Opaque(chars) if any(isinstance(m, Opaque) for m in members) else chars
