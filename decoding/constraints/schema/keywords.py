"""JSON Schema's keywords, and where subschemas lie among them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from decoding.constraints.schema import limits
from decoding.constraints.schema.errors import SchemaLimitError, pointer

# The keywords that constrain a value, by the draft that brought them.
_NEW_KEYWORDS = {
    4: "$ref type enum allOf anyOf oneOf not minimum maximum exclusiveMinimum exclusiveMaximum multipleOf "
    "minLength maxLength pattern format items additionalItems minItems maxItems uniqueItems properties "
    "patternProperties additionalProperties required minProperties maxProperties dependencies",
    6: "const contains propertyNames contentEncoding contentMediaType",
    7: "if then else",
    2019: "$recursiveRef dependentRequired dependentSchemas minContains maxContains unevaluatedItems "
    "unevaluatedProperties",
    2020: "$dynamicRef prefixItems",
}
KEYWORDS_BY_DRAFT = {
    draft: frozenset(" ".join(names for since, names in _NEW_KEYWORDS.items() if since <= draft).split())
    - ({"contentEncoding", "contentMediaType"} if draft >= 2019 else set())
    - ({"$recursiveRef"} if draft >= 2020 else set())
    for draft in _NEW_KEYWORDS
}
# The keywords that only describe a value, with the type that each takes.
ANNOTATIONS: dict[str, type] = {
    **dict.fromkeys(("title", "description", "$comment"), str),
    **dict.fromkeys(("deprecated", "readOnly", "writeOnly"), bool),
    "examples": list,
    "default": object,
}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
DEFINITIONS = ("$defs", "definitions")
ALL_KEYWORDS = frozenset({"$schema", "$id", "$anchor", "nullable"}).union(
    *KEYWORDS_BY_DRAFT.values(), ANNOTATIONS, DEFINITIONS
)
# Their subschemas apply to the same value as the schema that holds them.
IN_PLACE = frozenset({"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependencies", "dependentSchemas"})
# They hold subschemas by name.
MAPS = frozenset({*DEFINITIONS, "properties", "patternProperties", "dependencies", "dependentSchemas"})
APPLICATORS = (IN_PLACE | MAPS) | {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}


def children(raw: dict[str, Any], path: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The keyword, path and body of each subschema directly inside this one."""
    # Each child's path repeats this one, so a long name above many subschemas would multiply in memory.
    if len(path) > limits.MAX_PATH_LENGTH:
        raise SchemaLimitError(f"a subschema's path is longer than {limits.MAX_PATH_LENGTH:,} characters", path[:200])
    for keyword, value in raw.items():
        if keyword not in APPLICATORS:
            continue
        here = f"{path}/{keyword}"
        if isinstance(value, list):
            yield from ((keyword, f"{here}/{i}", c) for i, c in enumerate(value) if isinstance(c, dict))
        elif isinstance(value, dict) and keyword in MAPS:
            yield from ((keyword, pointer(here, k), c) for k, c in value.items() if isinstance(c, dict))
        elif isinstance(value, dict):
            yield keyword, here, value


def follow(target: Any, json_pointer: str) -> Any:
    """What the pointer leads to, or None."""
    for step in json_pointer.split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def last_keyword(steps: Iterable[str | int]) -> str:
    """The innermost keyword on a path into a schema. A property's name is none, even if it is `type`."""
    keyword, is_name = "", False
    for step in steps:
        if not is_name and step in ALL_KEYWORDS:
            keyword, is_name = str(step), step in MAPS
        else:
            is_name = False
    return keyword
