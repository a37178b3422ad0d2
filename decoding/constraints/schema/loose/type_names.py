"""Reads types in the words of programming languages: `STRING`, `dict`, `List[int]`, `str | None`."""

import re
from typing import Any

_WORDS: dict[str, dict[str, Any]] = {
    word: {"type": name} if name else {}
    for name, words in {
        "string": "string str text char character varchar",
        "integer": "integer int uint long short bigint biginteger",
        "number": "number num numeric float double decimal real bigdecimal",
        "boolean": "boolean bool",
        "array": "array list tuple set sequence vector vec arraylist",
        "object": "object obj dict dictionary map mapping hash hashmap hashtable record struct",
        "null": "null none nonetype nil",
        "": "any unknown mixed json enum type_unspecified",
    }.items()
    for word in words.split()
} | {
    word: {"type": "string", "format": "date-time" if word == "datetime" else word}
    for word in ("date", "time", "datetime", "date-time", "email", "uri", "uuid")
}
_GENERIC = re.compile(r"(\w+) ?[\[<](.+)[\]>]")
_SEPARATOR = re.compile(r"[\[\]<>|,]| or ")
_MAX_LENGTH = 100


def read_type(written: Any) -> dict[str, Any] | None:
    """The schema that a type's name, or a list of names, stands for. None if it has no plain meaning."""
    names = ["null" if name is None else name for name in (written if isinstance(written, list) else [written])]
    if not all(isinstance(name, str) and len(name) <= _MAX_LENGTH for name in names):
        return None
    # Docstrings write "str, optional". Whether a key is optional is for `required` to say.
    parts = [part for name in dict.fromkeys(names) for part in _alternatives(name.lower()) if part != "optional"]
    readings = [reading for part in parts if (reading := _read_name(part)) is not None]
    if not readings or len(readings) < len(parts):
        return None
    if {} in readings:
        return {}
    types = [reading["type"] for reading in readings]
    distinct = list(dict.fromkeys(t for entry in types for t in (entry if isinstance(entry, list) else [entry])))
    # `items` and `format` would also bind the other alternatives of the same type.
    details = {k: v for reading in readings if types.count(reading["type"]) == 1 for k, v in reading.items()}
    return details | {"type": distinct[0] if len(distinct) == 1 else distinct}


def _alternatives(text: str) -> list[str]:
    """Splits a union, but not inside brackets."""
    parts, start, depth = [], 0, 0
    for match in _SEPARATOR.finditer(text):
        if match[0] in "[]<>":
            depth += 1 if match[0] in "[<" else -1
        elif not depth:
            parts.append(text[start : match.start()])
            start = match.end()
    return [part.strip() for part in (*parts, text[start:])]


def _read_name(name: str) -> dict[str, Any] | None:
    name = name.removeprefix("typing.")
    if name.endswith("[]"):
        name = f"list[{name[:-2]}]"
    if not (generic := _GENERIC.fullmatch(name)):
        return _WORDS.get(re.sub("(?:8|16|32|64)$", "", name))
    outer, inner = generic.groups()
    if outer in ("optional", "union"):
        return read_type([inner, "null"] if outer == "optional" else inner)
    reading = _WORDS.get(outer)
    if reading == {"type": "array"} and (items := read_type(inner)):
        return {"type": "array", "items": items}
    return reading
