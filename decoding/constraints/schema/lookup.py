"""What a schema says about one place in a value that is still being written."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jsonschema_rs

from decoding.constraints.schema.compiler import Schema
from decoding.constraints.schema.document import Subschema
from decoding.constraints.schema.validators import build_validator, satisfies

Path = tuple[str | int, ...]

# The keywords that need no subschema, and that more keys in an object could not satisfy.
_LOCAL_RULES = {
    *("enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength"),
    *("maxLength", "pattern", "format", "minItems", "maxItems", "uniqueItems", "maxProperties"),
}
_MAX_MESSAGE_LENGTH = 300


class Fault(NamedTuple):
    keyword: str
    message: str


class SchemaLookup:
    """It does not see the rest of the value, so it assumes that any branch of a union may apply."""

    def __init__(self, schema: Schema) -> None:
        self._document = schema.graph
        self._validators: dict[Subschema, jsonschema_rs.Validator] = {}

    def has_no_rules(self, path: Path) -> bool:
        """Whether only its type is asked of the value there."""
        return not any(_LOCAL_RULES & subschema.keywords.keys() for subschema in self._subschemas(path))

    def arguments(self, path: Path, keyword: str) -> list[Any]:
        """The keyword's value in each subschema that may apply there."""
        return [subschema.keywords[keyword] for subschema in self._subschemas(path) if keyword in subschema.keywords]

    def fault(self, path: Path, value: Any) -> Fault | None:
        """Why the value cannot stand there. Its own members are not looked at."""

        def raw_fault(raw: Any, depth: int) -> Fault | None:
            if isinstance(raw, dict):
                return subschema_fault(self._document.subschema(raw), depth)
            return Fault("additionalProperties", "this key or item is not allowed") if raw is False else None

        @cache  # recursive unions would otherwise take exponential time
        def subschema_fault(subschema: Subschema, depth: int) -> Fault | None:
            keywords = subschema.keywords
            if depth == len(path):
                faults = [self._local_fault(subschema, value)]
            elif (kind := "array" if isinstance(path[depth], int) else "object") not in keywords.get("type", kind):
                return Fault("type", f"an {kind} is not allowed here")
            else:
                faults = [raw_fault(raw, depth + 1) for raw in _member_schemas(subschema, path[depth])]
            faults += [raw_fault(raw, depth) for raw in (*subschema.targets.values(), *keywords.get("allOf", ()))]
            for union in filter(None, (keywords.get("anyOf"), keywords.get("oneOf"))):
                branches = [raw_fault(raw, depth) for raw in union]
                if all(branches):  # a wrong type is the least helpful message
                    faults.append(min(filter(None, branches), key=lambda fault: fault.keyword == "type"))
            return next(filter(None, faults), None)

        return raw_fault(self._document.root, 0)

    def _local_fault(self, subschema: Subschema, value: Any) -> Fault | None:
        if subschema not in self._validators:
            local = {name: rule for name, rule in subschema.keywords.items() if name in _LOCAL_RULES or name == "type"}
            self._validators[subschema] = build_validator(local, self._document.draft)
        error = next(self._validators[subschema].iter_errors(value), None)
        return None if error is None else Fault(error.kind.name, error.message[:_MAX_MESSAGE_LENGTH])

    def _subschemas(self, path: Path) -> list[Subschema]:
        level = self._with_branches([self._document.root])
        for step in path:
            level = self._with_branches([raw for subschema in level for raw in _member_schemas(subschema, step)])
        return level

    def _with_branches(self, raws: list[Any]) -> list[Subschema]:
        found = list(dict.fromkeys(self._document.subschema(raw) for raw in raws if isinstance(raw, dict)))
        seen = set(found)
        for subschema in found:
            found += [other for other in subschema.in_place if other not in seen]
            seen.update(subschema.in_place)
        return found


_LOOKUPS: WeakKeyDictionary[Schema, SchemaLookup] = WeakKeyDictionary()


def lookup_for(schema: Schema) -> SchemaLookup:
    """Shared by all replies, so that each of its validators is built once."""
    return _LOOKUPS.get(schema) or _LOOKUPS.setdefault(schema, SchemaLookup(schema))


def _member_schemas(subschema: Subschema, step: str | int) -> Iterator[Any]:
    keywords = subschema.keywords
    if isinstance(step, int):
        prefix, rest = keywords.get("prefixItems", ()), keywords.get("items")
        if isinstance(rest, list):
            prefix, rest = rest, keywords.get("additionalItems")
        yield prefix[step] if step < len(prefix) else rest
        return
    named = [
        raw for pattern, raw in keywords.get("patternProperties", {}).items() if satisfies(step, "pattern", pattern)
    ]
    named += [keywords["properties"][step]] if step in keywords.get("properties", ()) else []
    yield from named or [keywords.get("additionalProperties")]
