"""Rereads the keywords of one subschema. A value that JSON Schema allows is never changed."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from decoding.constraints.schema.keywords import ALL_KEYWORDS, ANNOTATIONS, APPLICATORS, DEFINITIONS, MAPS
from decoding.constraints.schema.loose.type_names import read_type

# The keyword that was reread, and how.
Change = tuple[str, str]

_TYPES = ("object", "string", "number", "integer", "array", "null", "boolean")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_TEXTS = ("pattern", "$ref", "$id", "format")
_NUMBERS_AND_FLAGS = {name for name in ALL_KEYWORDS if name.startswith(("min", "max", "exclusive"))} | {
    *("multipleOf", "uniqueItems", "nullable", "required")
}


def reread_keywords(raw: dict[str, Any]) -> Iterator[Change]:
    for keyword, value in list(raw.items()):
        if keyword not in ALL_KEYWORDS:
            continue
        if _is_absent(keyword, value):
            del raw[keyword]
            yield keyword, f"{_shown(value)} is read as no {keyword}"
        elif (meant := _meant(keyword, value)) != value:
            raw[keyword] = meant
            yield keyword, _read_as(value, meant)
    yield from _reread_type(raw)
    if isinstance(raw.get("required"), bool):
        # On a property, the enclosing object has already taken the flag.
        yield "required", f"{_shown(raw.pop('required'))} is ignored, as it does not stand on a property"
    if isinstance(raw.get("properties"), dict):
        yield from _lift_keywords(raw)
        yield from _reread_properties(raw)


def _is_absent(keyword: str, value: Any) -> bool:
    if keyword in ANNOTATIONS:
        return not isinstance(value, ANNOTATIONS[keyword])
    if value is None:
        return keyword != "const"
    if value == []:
        return keyword not in ("const", "enum", "required")
    if value == {}:
        return keyword not in ("const", "dependentRequired") and (
            keyword in _SCHEMA_LISTS or keyword not in APPLICATORS
        )
    return value == "" and keyword not in ("const", *_TEXTS)


def _meant(keyword: str, value: Any) -> Any:
    if keyword in _NUMBERS_AND_FLAGS:
        value = _unquoted(value)
    match keyword, value:
        case "required", str():
            return [value]
        case "required", list() if all(isinstance(name, str) for name in value):
            return list(dict.fromkeys(value))
        case "properties", list() if all(isinstance(p, dict) and isinstance(p.get("name"), str) for p in value):
            return {p["name"]: {k: v for k, v in p.items() if k != "name"} for p in value}
        case _, dict() if keyword in _SCHEMA_LISTS:
            return [value]
        case _, list() if keyword in APPLICATORS:
            return [_as_schema(item) for item in value]
        case _, str() if keyword in APPLICATORS and keyword not in MAPS:
            return _as_schema(value)
    return value


def _as_schema(value: Any) -> Any:
    """A subschema that was given as a type's name, or as a boolean in quotes."""
    if isinstance(value, str) and (reading := read_type(value)) is not None:
        return reading
    return flag if isinstance(flag := _unquoted(value), bool) else value


def _unquoted(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(inner := json.loads(value.lower(), parse_constant=str), int | float):
                return inner
    return value


def _reread_type(raw: dict[str, Any]) -> Iterator[Change]:
    written = raw.get("type", "object")
    names = written if isinstance(written, list) else [written]
    if all(name in _TYPES for name in names) and len(set(names)) == len(names):
        return
    if (reading := read_type(written)) is None:
        return
    del raw["type"]
    raw.update(reading | raw)
    yield "type", _read_as(written, reading if len(reading) > 1 else reading.get("type", {}))
    # Gemini's dialect, which writes INTEGER, also lists numbers in quotes.
    if raw.get("type") in ("integer", "number") and isinstance(listed := raw.get("enum"), list):
        raw["enum"] = [_unquoted(value) for value in listed]
        if raw["enum"] != listed:
            yield "enum", _read_as(listed, raw["enum"])


def _lift_keywords(raw: dict[str, Any]) -> Iterator[Change]:
    """Moves an object's own keywords out of its `properties`."""
    properties = raw["properties"]
    if properties.get("type") == "object" and isinstance(properties.get("properties"), dict):
        raw.update(properties)
        yield "properties", "it holds a whole object schema, which is read as this one"
        return
    for keyword, kind in (("required", list), (DEFINITIONS[0], dict)):
        if isinstance(properties.get(keyword), kind) and not raw.get(keyword):
            raw[keyword] = properties.pop(keyword)
            yield keyword, "it stands among the properties, and is read as a keyword beside them"


def _reread_properties(raw: dict[str, Any]) -> Iterator[Change]:
    flagged = []
    for name, value in raw["properties"].items():
        if isinstance(value, dict):
            if isinstance(flag := _unquoted(value.get("required")), bool):
                del value["required"]
                flagged += [name] * flag
                yield (
                    "required",
                    f"the flag on {_shown(name)} is read as {'' if flag else 'not '}listing it as required",
                )
        elif (meant := {} if value in (None, []) else _as_schema(value)) != value:
            raw["properties"][name] = meant
            yield "properties", f"for {_shown(name)}, {_read_as(value, meant)}"
    if flagged and isinstance(required := raw.setdefault("required", []), list):
        raw["required"] = _meant("required", required + flagged)


def _read_as(written: Any, meant: Any) -> str:
    return f"{_shown(written)} is read as {'any value' if meant == {} else _shown(meant)}"


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
