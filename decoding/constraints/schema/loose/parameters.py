"""Finds a tool's parameters where they are not given as an object's schema."""

from typing import Any

from decoding.constraints.schema.errors import Reread
from decoding.constraints.schema.keywords import ALL_KEYWORDS, IN_PLACE, MAPS, REFERENCES
from decoding.constraints.schema.loose.type_names import read_type

_DECLARING = frozenset({"properties", "patternProperties", "allOf", "anyOf", "oneOf", *REFERENCES})
# In an object's schema these hold a JSON object themselves, so that they are not taken for properties.
_OBJECT_KEYWORDS = IN_PLACE | MAPS | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_OBJECT_KEYWORDS |= {"dependentRequired", "const", "default", "example", "contentSchema", "externalDocs"}
_WRAPPERS = ("parameters", "schema", "input_schema", "inputSchema", "json_schema", "jsonSchema", "json")


def reread_parameters(schema: Any) -> tuple[Any, list[Reread]]:
    """Read to the letter, these forms would pass as unknown keywords, and the tool would have no parameters."""
    if not isinstance(schema, dict) or not _DECLARING.isdisjoint(schema):
        return schema, []
    for key in _WRAPPERS:
        if isinstance(inner := schema.get(key), dict) and "properties" in inner and len(schema) == 1:
            return inner, [Reread("", key, f"the schema inside {key} is read as the tool's parameters")]
    if isinstance(written := schema.get("type"), str) and read_type(written) != {"type": "object"}:
        return schema, []
    properties = {name: value for name, value in schema.items() if _is_property(name, value)}
    if not properties:
        return schema, []
    others = {name: value for name, value in schema.items() if name not in properties}
    message = f"it is missing, so these keys are read as properties: {', '.join(properties)[:200]}"
    return others | {"properties": properties}, [Reread("", "properties", message)]


def _is_property(name: str, value: Any) -> bool:
    if name in _OBJECT_KEYWORDS or name.startswith(("$", "x-")):
        return False
    if isinstance(value, str):
        return name not in ALL_KEYWORDS and read_type(value) is not None
    return isinstance(value, dict) and any(
        isinstance(value.get(keyword), str | list) for keyword in ("type", "enum", "description", *_DECLARING)
    )
