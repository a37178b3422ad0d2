"""Other ways to write what the model meant. None of them is fuzzy: `eu-west-3` is never `eu-west-1`."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from typing import Any
from urllib.parse import quote, unquote

from chat_templates.formats.arguments.as_json import write_json
from chat_templates.formats.arguments.outline import Piece, read_number
from decoding.constraints.schema.lookup import SchemaLookup

# A sign at either end is no separator: "-5" and "O-" keep theirs.
_SEPARATOR = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_URI_FORMATS = {"uri", "uri-reference", "iri", "iri-reference"}
_URI_SIGNS = "%/:?#@!$&'()*+,;="
_MAX_PLAIN_DIGITS = 330
_DATE_AND_SPACE = re.compile(r"\A([0-9-]{10}) (?=[0-9])")
# What a model leaves out of a time: its zone, the seconds too, or the whole time of day.
_TIME_ENDINGS = ("Z", ":00Z", "T00:00:00Z")


def equivalent_names(name: str, names: Iterable[Any]) -> list[str]:
    """Those that differ from the name only in letter case and separators."""
    folded = _fold(name)
    return [other for other in dict.fromkeys(n for n in names if isinstance(n, str)) if _fold(other) == folded]


def is_said_in(wanted: Any, written: Any) -> bool:
    """Whether each scalar in one value is also in the other. That some other flag is true says nothing of this one."""
    others = [scalar for scalar in _scalars(written) if not isinstance(scalar, bool)]
    folded = {_fold(str(other)) for other in others}
    return all(not isinstance(s, bool) and (_fold(str(s)) in folded or s in others) for s in _scalars(wanted))


def spellings(piece: Piece) -> Iterator[Piece]:
    """The same scalar or key, first as the model wrote it."""
    literals = [write_json(piece.value)]
    if type(piece.value) in (int, float):
        number = Decimal(piece.literal)
        if abs(number.adjusted()) < _MAX_PLAIN_DIGITS:
            literals = [str(int(number)), *literals, f"{number:f}"]
        literals = [literal for literal in literals if Decimal(literal) == number]
    yield piece
    yield from (replace(piece, literal=literal) for literal in dict.fromkeys(literals) if literal != piece.literal)


def respellings(piece: Piece, lookup: SchemaLookup) -> Iterator[Piece]:
    """Other values that mean what this scalar means. Not all of them are valid."""
    value = piece.value
    text = value if isinstance(value, str) else piece.literal
    listed = [*lookup.arguments(piece.path, "const"), *(v for vs in lookup.arguments(piece.path, "enum") for v in vs)]
    texts = [name for own in (text, unquote(text), quote(text, _URI_SIGNS)) for name in equivalent_names(own, listed)]
    if isinstance(value, str):
        formats = set(lookup.arguments(piece.path, "format"))
        if formats & _URI_FORMATS and re.match(r"\S*[:/]", text):  # a phrase is not an address that lacks its escapes
            texts.append(quote(text, _URI_SIGNS))
        if "date-time" in formats:
            texts.append(_DATE_AND_SPACE.sub(r"\1T", text))
        if _JSON_NUMBER.fullmatch(text) and (number := read_number(text)) is not None:
            yield replace(piece, value=number, literal=text)
        if text.lower() in ("true", "false", "null"):
            yield replace(piece, value=json.loads(text.lower()), literal=text.lower())
    elif value is not None:
        texts.append(text)
    if type(value) in (int, float):  # 6.022e23 in plain digits is not the double that a schema lists
        equals = (other for other in listed if type(other) is float and Decimal(repr(other)) == Decimal(text))
        yield from (replace(piece, value=other, literal=repr(other)) for other in equals)
    yield from (
        replace(piece, value=other, literal=write_json(other)) for other in dict.fromkeys(texts) if other != value
    )


def unfinished_time(piece: Piece, lookup: SchemaLookup) -> Piece | None:
    """The string with its quote left open, if it is a time that only lacks its end."""
    if not isinstance(piece.value, str) or not {"date-time", "time"} & set(lookup.arguments(piece.path, "format")):
        return None
    text = _DATE_AND_SPACE.sub(r"\1T", piece.value)
    if all(lookup.fault(piece.path, text + ending) for ending in _TIME_ENDINGS):
        return None
    return replace(piece, value=text, literal=write_json(text), is_complete=False)


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _scalars(member)
    else:
        yield value


def _fold(text: str) -> str:
    def without(separator: re.Match[str]) -> str:  # "1-2" is not "12"
        return "-" if (separator.string[separator.start() - 1] + separator.string[separator.end()]).isdigit() else ""

    return _SEPARATOR.sub(without, unicodedata.normalize("NFC", text).strip()).casefold()
