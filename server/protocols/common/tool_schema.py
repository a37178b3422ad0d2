"""Finds a tool's schema in its definition, also where a client has put it in the wrong place."""

import difflib
import re
from typing import Any, NamedTuple

from pydantic_core import from_json

from chat_templates.request import SchemaNote
from server.protocols.common.encoding import Json

# Keys are compared in lower case, without separators.
_SCHEMA_KEY = re.compile(r"(tool|function|input)?(params?|parms|parameters?|args|arguments|inputs?)?(json)?(schema)?")
_RESULT_KEY = re.compile("output|response|result|return")
_OTHER_FIELDS = {"type", "name", "description", "strict", "function", "tool", "cache_control", "input_examples"}
_KEYWORDS = (
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
)
_VALUE_TYPES = ("string", "number", "integer", "boolean", "array")


class FoundSchema(NamedTuple):
    schema: Json | None  # None masks the tool out
    notes: tuple[SchemaNote, ...] = ()  # without the tool's name


def find_schema(definition: Json, proper_key: str) -> FoundSchema:
    """Left unread, a misplaced schema would give calls with `{}` for arguments."""
    given = definition.get(proper_key, {})
    strays = {key: value for key, value in definition.items() if key != proper_key and key not in _OTHER_FIELDS}
    if isinstance(given, dict) and not any(isinstance(value, dict | list | str) for value in strays.values()):
        return FoundSchema(given)

    notes: list[SchemaNote] = []

    def note(key: str, message: str) -> None:
        notes.append(SchemaNote(None, "", key, "reread", message))

    schema: Json = {}
    for key in [proper_key, *_schema_keys(strays)]:
        value = definition.get(key, {})
        if (candidate := _as_object(value)) is None and _is_blank(schema):
            message = f"'{key}' is not a JSON Schema object, so the tool cannot be called."
            return FoundSchema(None, (SchemaNote(None, "", key, "masked_out", message),))
        if candidate is not None and _is_blank(schema):
            schema = candidate or schema
            if key != proper_key:
                note(key, f"'{key}' was read as '{proper_key}'.")
            elif candidate is not value:
                note(key, f"'{key}' should be a JSON object, and was read as one.")
        elif candidate != schema:
            note(key, f"'{key}' was not used, as the tool has another schema.")
        strays.pop(key, None)

    for key in _KEYWORDS:
        if key in strays and not (key == "required" and isinstance(strays[key], bool)):
            if schema.get(key) in (None, [], {}):
                schema = {"type": "object"} | schema | {key: strays[key]}
                note(key, f"'{key}' was moved into '{proper_key}'.")
            elif schema[key] != strays[key]:
                note(key, f"'{key}' beside '{proper_key}' was not used, as the schema has its own.")
    properties = {key: value for key, value in strays.items() if key not in _KEYWORDS and _is_property(key, value)}
    if properties and _is_blank({key: value for key, value in schema.items() if key != "required"}):
        schema = schema | {"type": "object", "properties": properties}
        note("properties", f"Fields that describe a value were read as the properties of '{proper_key}'.")
    return FoundSchema(schema, tuple(notes))


def _schema_keys(strays: Json) -> list[str]:
    """Other protocols' names for the schema, and misspellings."""
    keys = {
        re.sub(r"[-_ ]", "", key.lower()): key
        for key, value in strays.items()
        if isinstance(value, dict | list | str)
        and not (isinstance(value, dict) and value.get("type") in _VALUE_TYPES)  # a property that is named `input`
        and key not in _KEYWORDS
        and not _RESULT_KEY.search(key.lower())
    }
    near = {key for name in ("parameters", "inputschema") for key in difflib.get_close_matches(name, keys, cutoff=0.75)}
    return [key for plain, key in keys.items() if plain in near or (plain and _SCHEMA_KEY.fullmatch(plain))]


def _as_object(value: Any) -> Json | None:
    if isinstance(value, str):
        try:
            value = from_json(value.strip() or "{}", allow_inf_nan=False)
        except ValueError:
            return None
    if value in ([], None) or value is True:  # PHP and Lua write an empty object as a list
        return {}
    if isinstance(value, list) and all(map(_is_named_parameter, value)):
        properties = {entry["name"]: {key: entry[key] for key in entry if key != "name"} for entry in value}
        return {"type": "object", "properties": properties}
    return value if isinstance(value, dict) else None


def _is_named_parameter(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("name"), str) and "type" in entry


def _is_blank(schema: Json) -> bool:
    """Adapters fill in such a schema for a tool in which they find none."""
    return not any(
        value for key, value in schema.items() if key not in ("type", "additionalProperties", "title", "$schema")
    )


def _is_property(key: str, value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_object = value.get("type") == "object" or "properties" in value
    return not _RESULT_KEY.search(key.lower()) if is_object else value.get("type") in _VALUE_TYPES or "enum" in value
