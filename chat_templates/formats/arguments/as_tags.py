"""Arguments in Qwen's parameter tags, up to the function's closing tag.

Strings are raw, so only the schema tells the number 7 from the string "7".
"""

import itertools
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from chat_templates.formats.arguments.as_json import outline_json, spell_json, write_json
from chat_templates.formats.arguments.outline import Outline, Path, Piece
from chat_templates.formats.arguments.syntax import Syntax
from chat_templates.formats.arguments.to_json import LEXEME, Translation
from decoding.constraints.schema import Schema, Violation, notation
from decoding.constraints.schema.lookup import SchemaLookup, lookup_for

_KEY_START, _KEY_END = notation.XML_KEY_START.encode(), notation.XML_KEY_END.encode()
_VALUE_END, _END = notation.XML_VALUE_END.encode(), notation.XML_END.encode()
_MAX_READINGS = 64
# The same tags as a model may write them without a mask. The last one may be cut short.
_LOOSE_KEY = re.compile(rb"%b([^>\n]*)>\n?" % _KEY_START)
_LOOSE_VALUE = re.compile(rb"(.*?)\n?%b\n?" % _VALUE_END.strip(), re.DOTALL)
_CUT_TAG = re.compile(rb"<[^>\n]*\Z")


class _Parameter(NamedTuple):
    start: int
    value_start: int
    stop: int  # after its closing tag

    def key(self, text: bytes) -> bytes:
        return text[self.start + len(_KEY_START) : self.value_start - len(_KEY_END)]

    def value(self, text: bytes) -> bytes:
        return text[self.value_start : self.stop - len(_VALUE_END)]


class XmlReader:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._parameters: list[_Parameter] = []
        self._num_read = 0

    def read(self, text: bytearray) -> int | None:
        while True:
            start = self._parameters[-1].stop if self._parameters else 0
            if text.startswith(_END, start):
                return start + len(_END)
            key_end = text.find(_KEY_END, start)
            value_start = key_end + len(_KEY_END)
            unsearched = max(value_start - 1, self._num_read - len(_VALUE_END))
            if key_end < 0 or (end := text.find(_VALUE_END, unsearched)) < 0:
                self._num_read = len(text)
                return None
            self._parameters.append(_Parameter(start, value_start, end + len(_VALUE_END)))

    def finish(self, text: bytes) -> bytes | Violation:
        """A value that looks like a number, a boolean, null or a container is one, unless only a string is valid."""
        typed = [p.key(text).decode() for p in self._parameters if _is_typed(p.value(text))]
        result = self._untype_until_valid(text, list(typed))
        if isinstance(result, bytes):
            return result
        # In a union of objects, a wrong reading can be blamed on a key of the wrong branch.
        readings = (keys for size in range(len(typed), -1, -1) for keys in itertools.combinations(typed, size))
        results = (
            self._translate(text, keys).check(self._schema) for keys in itertools.islice(readings, _MAX_READINGS)
        )
        return next((other for other in results if isinstance(other, bytes)), result)

    def _untype_until_valid(self, text: bytes, typed: list[str]) -> bytes | Violation:
        """Reads each typed value that the check blames as a string instead."""
        violations: dict[str, Violation] = {}
        while isinstance(result := self._translate(text, typed).check(self._schema), Violation):
            key = str(result.path[0]) if result.path else None
            if key not in typed:
                # If it fails as a string only for being one, its violation as a typed value is the real one.
                return violations.get(key, result) if key and result.keyword == "type" else result
            violations[key] = result
            typed.remove(key)
        return result

    def _translate(self, text: bytes, typed: Collection[str]) -> Translation:
        translation = Translation()
        translation.add(b"{", (0, 0))
        for parameter in self._parameters:
            (start, value_start, stop), key, value = parameter, parameter.key(text), parameter.value(text)
            translation.add(b", " if start else b"", (start, start))
            translation.add_string(key, (start, value_start))
            translation.add(b": ", (value_start, value_start))
            if key.decode() in typed:
                for found in LEXEME.finditer(text, value_start, value_start + len(value)):
                    translation.add_lexeme(found[0], found.span())
            else:
                translation.add_string(value, (value_start, stop))
        translation.add(b"}", (len(text) - len(_END), len(text)))
        return translation


def _is_typed(value: bytes) -> bool:
    if value.decode() in notation.PYTHON_WORDS.values():
        return True
    try:
        return value == value.strip() and not isinstance(json.loads(value.decode(), parse_constant=str), str)
    except (ValueError, RecursionError):
        return False


def _write(arguments: dict[str, Any]) -> str:
    start, key_end, value_end = notation.XML_KEY_START, notation.XML_KEY_END, notation.XML_VALUE_END
    texts = {key: value if isinstance(value, str) else write_json(value) for key, value in arguments.items()}
    return "".join(f"{start}{key}{key_end}{text}{value_end}" for key, text in texts.items()) + notation.XML_END


def _outline(text: bytes, schema: Schema) -> Outline:
    outline = Outline(text)
    return outline.read(lambda: _read_parameters(outline, outline.root.setdefault("", {}), lookup_for(schema)))


def _read_parameters(outline: Outline, arguments: dict[str, Any], lookup: SchemaLookup) -> None:
    while not outline.text.startswith(_END, start := outline.skip_space()):
        if not (found := outline.take(_LOOSE_KEY)):
            outline.take(_CUT_TAG)
            outline.skip_space()
            outline.end_with_junk(())
            return
        path = (found[1].decode(errors="replace"),)
        outline.add(Piece("key", path, start, outline.at, path[0]))
        start, found = outline.at, outline.take(_LOOSE_VALUE)
        raw = found[1] if found else outline.text[start:]
        stop, text = outline.at if found else len(outline.text), raw.decode(errors="replace")
        if found and _is_meant_as_typed(text, path, lookup):
            outline.at = start
            outline.read_value(path, arguments)
            outline.at = outline.pieces[-1].stop = stop
        else:
            outline.add(Piece("scalar", path, start, stop, text, write_json(text), is_complete=bool(found)), arguments)
    outline.add(Piece("close", (), start, start + len(_END), arguments))


def _is_meant_as_typed(text: str, path: Path, lookup: SchemaLookup) -> bool:
    """As in `XmlReader.finish`, it is a string after all where the schema takes a string and not its type."""
    if not (_is_typed(text.encode()) and (typed := outline_json(text.encode() + b"\n")).is_complete):
        return False
    faults = lookup.fault(path, typed.value), lookup.fault(path, text)
    is_wrong_type, is_string_wrong_type = (fault is not None and fault.keyword == "type" for fault in faults)
    return is_string_wrong_type or not is_wrong_type


def _spell(piece: Piece) -> tuple[str, str]:
    separator, text = spell_json(piece)
    if len(piece.path) != 1:
        return (separator, text) if piece.path else ("", notation.XML_END)
    if piece.kind == "key":
        return "", f"{notation.XML_KEY_START}{piece.value}{notation.XML_KEY_END}"
    if piece.kind == "open":
        return "", text
    return "", (piece.value if isinstance(piece.value, str) else text) + notation.XML_VALUE_END * piece.is_complete


XML = Syntax(notation.XML, XmlReader, _write, _outline, _spell)
