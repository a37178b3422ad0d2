"""Reads a client's schema: its draft, its subschemas and where its references lead."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

from decoding.constraints.schema import limits
from decoding.constraints.schema.errors import SchemaError, pointer
from decoding.constraints.schema.regex.syntax import PatternError, respell
from decoding.constraints.schema.validators import build_validator, is_valid_pattern, satisfies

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
_KEYWORDS = {
    draft: frozenset(" ".join(names for since, names in _NEW_KEYWORDS.items() if since <= draft).split())
    - ({"contentEncoding", "contentMediaType"} if draft >= 2019 else set())
    - ({"$recursiveRef"} if draft >= 2020 else set())
    for draft in _NEW_KEYWORDS
}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_IN_PLACE = frozenset({"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependencies", "dependentSchemas"})
_DEFINITIONS = frozenset({"$defs", "definitions"})
_MAPS = _DEFINITIONS | {"properties", "patternProperties", "dependencies", "dependentSchemas"}
_APPLICATORS = (_IN_PLACE | _MAPS) | {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_META_SCHEMA = re.compile(r"https?://json-schema\.org/(?:draft-0([467])|draft/(2019|2020)-[0-9]+)/")
_ROOT_URI = "https://tooljig.invalid/"


@dataclass(eq=False, slots=True)
class Subschema:
    path: str
    base_uri: str
    # Only the keywords that constrain a value under the document's draft.
    keywords: dict[str, Any]
    children: list["Subschema"] = field(default_factory=list)
    # Subschemas that apply to the same value as this one.
    in_place: list["Subschema"] = field(default_factory=list)
    # Subschemas that may apply to an item, or to a property whatever its name.
    for_any_member: list["Subschema"] = field(default_factory=list)
    # What each reference leads to. None where only the check can follow it.
    targets: dict[str, Any] = field(default_factory=dict)


class Document:
    """A private copy of a schema, known to be well formed and within the limits."""

    def __init__(self, text: str, draft: int) -> None:
        self.draft = draft
        self.root = json.loads(text)
        self.tracks_evaluation = False
        self._subschemas: dict[int, Subschema] = {}
        self._resources: dict[str, Any] = {_ROOT_URI: self.root}
        self._anchors: dict[tuple[str, str], Any] = {}
        self._dynamic_anchors: list[str] = []
        # Those that the root can reach.
        self.subschemas = self._link(self._index(self.root, "", _ROOT_URI, 0)) if isinstance(self.root, dict) else []
        self._bound_evaluations(self.subschemas)
        try:
            self.validator = build_validator(self.root, draft)
        except jsonschema_rs.ValidationError as error:
            raise SchemaError(error.message[:300], pointer("", *error.instance_path)) from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise SchemaError(str(error)[:300]) from None

    @classmethod
    def load(cls, schema: Any) -> "Document":
        if not isinstance(schema, dict | bool):
            raise SchemaError("a schema must be an object or a boolean")
        try:
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
            if len(text.encode()) > limits.MAX_BYTES:
                raise SchemaError(f"the schema is larger than {limits.MAX_BYTES:,} bytes")
        except RecursionError:
            raise _too_deep("") from None
        except (TypeError, ValueError) as error:
            raise SchemaError(f"the schema is not JSON: {error}") from None
        if isinstance(schema, dict) and (named := _META_SCHEMA.match(str(schema.get("$schema")))):
            return cls(text, int(named[1] or named[2]))
        try:
            return cls(text, 2020)
        except SchemaError as error:
            # Tuples under `items` and OpenAPI's boolean `exclusiveMinimum` come without a `$schema`.
            for draft in (2019, 7, 4) if error.path and not isinstance(error, _LimitError) else ():
                with contextlib.suppress(SchemaError):
                    return cls(text, draft)
            raise

    def subschema(self, raw: dict[str, Any]) -> Subschema:
        return self._subschemas[id(raw)]

    def _index(self, raw: dict[str, Any], path: str, base_uri: str, depth: int) -> Subschema:
        if known := self._subschemas.get(id(raw)):
            return known
        if depth > limits.MAX_NESTING:
            raise _too_deep(path)
        if len(self._subschemas) >= limits.MAX_SUBSCHEMAS:
            raise _LimitError(f"the schema has more than {limits.MAX_SUBSCHEMAS:,} subschemas", path)
        _translate_dialects(raw, path)
        if self.draft <= 7 and "$ref" in raw:
            keywords = {"$ref": raw["$ref"]}
        else:
            base_uri = self._register(raw, base_uri, path)
            known_keywords = _KEYWORDS[self.draft]
            keywords = {name: value for name, value in raw.items() if name in known_keywords}
        self.tracks_evaluation |= "unevaluatedProperties" in keywords or "unevaluatedItems" in keywords
        subschema = self._subschemas[id(raw)] = Subschema(path, base_uri, keywords)
        for keyword, child_path, child_raw in _children(raw, path):
            child = self._index(child_raw, child_path, base_uri, depth + 1)
            if keyword in keywords:
                subschema.children.append(child)
                if keyword in _IN_PLACE:
                    subschema.in_place.append(child)
                elif keyword != "properties":
                    subschema.for_any_member.append(child)
        return subschema

    def _register(self, raw: dict[str, Any], base_uri: str, path: str) -> str:
        if isinstance(identifier := raw.get("id" if self.draft == 4 else "$id"), str):
            base_uri, anchor = _join(base_uri, identifier, path)
            self._resources.setdefault(base_uri, raw)
            self._anchors[base_uri, anchor] = raw
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := raw.get(keyword), str):
                self._anchors[base_uri, name] = raw
        if "$dynamicAnchor" in raw or raw.get("$recursiveAnchor"):
            self._dynamic_anchors.append(str(raw.get("$dynamicAnchor", "")))
        return base_uri

    def _link(self, root: Subschema) -> list[Subschema]:
        """Resolve the references that the root can reach. Returns the subschemas that it reaches."""
        reached, seen = [root], {root}
        for subschema in reached:
            for keyword in REFERENCES:
                if keyword in subschema.keywords:
                    target = subschema.targets[keyword] = self._resolve(subschema, keyword)
                    if isinstance(target, dict):
                        subschema.in_place.append(self.subschema(target))
            for child in subschema.children + subschema.in_place:
                if child not in seen:
                    seen.add(child)
                    reached.append(child)
        return reached

    def _resolve(self, source: Subschema, keyword: str) -> Any:
        reference, path = source.keywords[keyword], pointer(source.path, keyword)
        if not isinstance(reference, str):
            raise SchemaError(f"{keyword} must be a string", path)
        uri, fragment = _join(source.base_uri, reference, path)
        if uri not in self._resources:
            if _META_SCHEMA.match(uri):
                return None
            raise SchemaError(f"{keyword} {reference!r} points outside the schema, and is never fetched", path)
        if keyword != "$ref" and self._dynamic_anchors.count(fragment) > 1:
            return None
        if fragment and not fragment.startswith("/"):
            target = self._anchors.get((uri, fragment))
        else:
            target = self._follow(self._resources[uri], fragment)
        if not isinstance(target, dict | bool):
            raise SchemaError(f"{keyword} {reference!r} does not lead to a schema", path)
        return target

    def _follow(self, target: Any, fragment: str) -> Any:
        resource = self.subschema(target)
        for step in fragment.split("/")[1:]:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
                target = target[int(step)]
            else:
                return None
        if isinstance(target, dict):
            # It may lie under a keyword that means nothing here, like OpenAPI's `components`.
            self._index(target, resource.path + fragment, resource.base_uri, 0)
        return target

    def _bound_evaluations(self, subschemas: list[Subschema]) -> None:
        """Refuse references that loop, or multiply, without ever entering a property or an item."""
        sizes: dict[Subschema, tuple[int, int]] = {}
        active: set[Subschema] = set()

        def measure(subschema: Subschema) -> tuple[int, int]:
            if not subschema.in_place:
                return 1, 1
            if subschema in active:
                raise SchemaError("a $ref leads back to itself without describing a value", subschema.path)
            if subschema not in sizes:
                if len(active) > limits.MAX_NESTING:
                    raise _too_deep(subschema.path)
                active.add(subschema)
                counts, depths = zip(*map(measure, subschema.in_place), strict=True)
                active.remove(subschema)
                if max(depths) > limits.MAX_NESTING:
                    raise _too_deep(subschema.path)
                if sum(counts) > limits.MAX_EVALUATIONS:
                    message = f"more than {limits.MAX_EVALUATIONS:,} subschemas apply to one value"
                    raise _LimitError(message, subschema.path)
                sizes[subschema] = 1 + sum(counts), 1 + max(depths)
            return sizes[subschema]

        for subschema in subschemas:
            measure(subschema)


class _LimitError(SchemaError):
    """No other draft would read the schema any better."""


def _too_deep(path: str) -> SchemaError:
    return _LimitError(f"the schema nests deeper than {limits.MAX_NESTING} levels", path)


def _join(base_uri: str, reference: str, path: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base_uri, unquote(reference[1:])
    try:
        uri, fragment = urldefrag(urljoin(base_uri, reference))
    except ValueError:
        raise SchemaError(f"{reference!r} is not a URI", path) from None
    return uri, unquote(fragment)


def _children(raw: dict[str, Any], path: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for keyword, value in raw.items():
        if keyword not in _APPLICATORS:
            continue
        here = f"{path}/{keyword}"
        if isinstance(value, list):
            yield from ((keyword, f"{here}/{i}", c) for i, c in enumerate(value) if isinstance(c, dict))
        elif isinstance(value, dict) and keyword in _MAPS:
            yield from ((keyword, pointer(here, k), c) for k, c in value.items() if isinstance(c, dict))
        elif isinstance(value, dict):
            yield keyword, here, value


def _translate_dialects(raw: dict[str, Any], path: str) -> None:
    """Restate OpenAPI's `nullable` and loosely spelled patterns in the terms that the validator reads."""
    # One draft, already chosen, covers the whole document.
    raw.pop("$schema", None)
    if raw.get("required") == []:
        del raw["required"]  # Harmless, but draft 4 forbids it.
    if raw.get("nullable") is True and isinstance(types := raw.get("type"), str | list):
        types = [types] if isinstance(types, str) else types
        raw["type"] = types if "null" in types else [*types, "null"]
    if isinstance(pattern := raw.get("pattern"), str):
        raw["pattern"] = _strict_pattern(pattern, f"{path}/pattern")
    if isinstance(patterns := raw.get("patternProperties"), dict):
        here = f"{path}/patternProperties"
        raw["patternProperties"] = {_strict_pattern(p, here): child for p, child in patterns.items()}


def _strict_pattern(pattern: str, path: str) -> str:
    if len(pattern) > limits.MAX_PATTERN_LENGTH:
        raise _LimitError(f"a pattern is longer than {limits.MAX_PATTERN_LENGTH:,} characters", path)
    if not satisfies(pattern, "format", "regex"):
        with contextlib.suppress(PatternError):
            pattern = respell(pattern)
    if is_valid_pattern(pattern):
        return pattern
    raise SchemaError(f"{pattern[:200]!r} is not a regular expression, or is too large to run", path)
