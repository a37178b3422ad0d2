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
from decoding.constraints.schema.errors import Reread, SchemaError, SchemaLimitError, pointer
from decoding.constraints.schema.keywords import IN_PLACE, KEYWORDS_BY_DRAFT, REFERENCES, children, follow, last_keyword
from decoding.constraints.schema.loose.parameters import reread_parameters
from decoding.constraints.schema.loose.reread import reread
from decoding.constraints.schema.regex.size import is_unrolled_within
from decoding.constraints.schema.regex.syntax import PatternError, respell
from decoding.constraints.schema.validators import build_validator, compiled_size, meta_validator, satisfies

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

    def __init__(self, text: str, draft: int, rereads: tuple[Reread, ...]) -> None:
        self.draft = draft
        self.rereads = rereads
        self.root = json.loads(text)
        self.tracks_evaluation = False
        self.num_pattern_bytes = 0  # A bound on what the validator's patterns take.
        self._patterns: dict[str, str] = {}
        self._subschemas: dict[int, Subschema] = {}
        self._resources: dict[str, Any] = {_ROOT_URI: self.root}
        self._anchors: dict[tuple[str, str], Any] = {}
        self._dynamic_anchors: list[str] = []
        # Those that the root can reach.
        self.subschemas = self._link(self._index(self.root, "", _ROOT_URI, 0)) if isinstance(self.root, dict) else []
        self._bound_evaluations(self.subschemas)
        self._validate_targets()
        try:
            self.validator = build_validator(self.root, draft)
        except jsonschema_rs.ValidationError as error:
            raise _malformed(error, "") from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise SchemaError(str(error)[:300]) from None

    @classmethod
    def load(cls, schema: Any, *, is_parameters: bool = False) -> "Document":
        """A valid schema is taken to the letter. Any other is reread, and refused if that does not make it valid."""
        schema, rereads = reread_parameters(schema) if is_parameters else (schema, [])
        if not isinstance(schema, dict | bool):
            raise SchemaError("a schema must be an object or a boolean")
        named = _META_SCHEMA.match(str(schema.get("$schema"))) if isinstance(schema, dict) else None
        try:
            return cls._first_valid(_as_text(schema), int(named[1] or named[2]) if named else None, rereads)
        except RecursionError:
            raise _too_deep("") from None

    @classmethod
    def _first_valid(cls, text: str, named_draft: int | None, rereads: list[Reread]) -> "Document":
        errors = []
        for attempt, draft, changes in _readings(text, named_draft):
            try:
                return cls(attempt, draft, (*rereads, *changes))
            except SchemaLimitError:
                raise
            except SchemaError as error:
                errors.append(error)
        # The second reading is the repaired schema under its own draft, so its error is one that rereading left.
        raise errors[1]

    def subschema(self, raw: dict[str, Any]) -> Subschema:
        return self._subschemas[id(raw)]

    def _index(self, raw: dict[str, Any], path: str, base_uri: str, depth: int) -> Subschema:
        if known := self._subschemas.get(id(raw)):
            return known
        if depth > limits.MAX_NESTING:
            raise _too_deep(path)
        if len(self._subschemas) >= limits.MAX_SUBSCHEMAS:
            raise SchemaLimitError(f"the schema has more than {limits.MAX_SUBSCHEMAS:,} subschemas", path)
        _translate_dialects(raw, self.draft)
        self._read_patterns(raw, path)
        if self.draft <= 7 and "$ref" in raw:
            keywords = {"$ref": raw["$ref"]}
        else:
            base_uri = self._register(raw, base_uri, path)
            known_keywords = KEYWORDS_BY_DRAFT[self.draft]
            keywords = {name: value for name, value in raw.items() if name in known_keywords}
        self.tracks_evaluation |= "unevaluatedProperties" in keywords or "unevaluatedItems" in keywords
        subschema = self._subschemas[id(raw)] = Subschema(path, base_uri, keywords)
        for keyword, child_path, child_raw in children(raw, path):
            child = self._index(child_raw, child_path, base_uri, depth + 1)
            if keyword in keywords:
                subschema.children.append(child)
                if keyword in IN_PLACE:
                    subschema.in_place.append(child)
                elif keyword != "properties":
                    subschema.for_any_member.append(child)
        return subschema

    def _read_patterns(self, raw: dict[str, Any], path: str) -> None:
        if isinstance(pattern := raw.get("pattern"), str):
            raw["pattern"] = self._pattern(pattern, path, "pattern")
        if isinstance(patterns := raw.get("patternProperties"), dict):
            raw["patternProperties"] = {self._pattern(p, path, "patternProperties"): c for p, c in patterns.items()}

    def _pattern(self, written: str, path: str, keyword: str) -> str:
        if written not in self._patterns:
            pattern = self._patterns[written] = _strict_pattern(written, path, keyword)
            self.num_pattern_bytes += compiled_size(pattern) or 0
            if self.num_pattern_bytes > limits.MAX_TOTAL_PATTERN_BYTES:
                raise SchemaLimitError("the schema's patterns are too large to run together", path, keyword)
        return self._patterns[written]

    def _register(self, raw: dict[str, Any], base_uri: str, path: str) -> str:
        if isinstance(identifier := raw.get("id" if self.draft == 4 else "$id"), str):
            base_uri, anchor = _join(base_uri, identifier, path, "$id")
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
            raise SchemaError(f"{keyword} must be a string", path, keyword)
        uri, fragment = _join(source.base_uri, reference, path, keyword)
        if uri not in self._resources:
            if _META_SCHEMA.match(uri):
                return None
            raise SchemaError(
                f"{keyword} {reference[:200]!r} points outside the schema, and is never fetched", path, keyword
            )
        if keyword != "$ref" and self._dynamic_anchors.count(fragment) > 1:
            return None
        if fragment and not fragment.startswith("/"):
            target = self._anchors.get((uri, fragment))
        else:
            target = self._follow(self._resources[uri], fragment)
        if not isinstance(target, dict | bool):
            raise SchemaError(f"{keyword} {reference[:200]!r} does not lead to a schema", path, keyword)
        return target

    def _follow(self, target: Any, fragment: str) -> Any:
        resource = self.subschema(target)
        target = follow(target, fragment)
        if isinstance(target, dict):
            # It may lie under a keyword that means nothing here, like OpenAPI's `components`.
            self._index(target, resource.path + fragment, resource.base_uri, 0)
        return target

    def _validate_targets(self) -> None:
        """Building the validator checks the schema's form only under keywords that its draft knows."""
        targets = {id(t): t for subschema in self.subschemas for t in subschema.targets.values() if isinstance(t, dict)}
        for target in targets.values():
            if error := next(meta_validator(self.draft).iter_errors(target), None):
                raise _malformed(error, self.subschema(target).path)

    def _bound_evaluations(self, subschemas: list[Subschema]) -> None:
        """Refuse references that loop, or multiply, without ever entering a property or an item."""
        sizes: dict[Subschema, tuple[int, int]] = {}
        active: set[Subschema] = set()

        def measure(subschema: Subschema) -> tuple[int, int]:
            if not subschema.in_place:
                return 1, 1
            if subschema in active:
                raise SchemaError("a $ref leads back to itself without describing a value", subschema.path, "$ref")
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
                    raise SchemaLimitError(message, subschema.path)
                sizes[subschema] = 1 + sum(counts), 1 + max(depths)
            return sizes[subschema]

        for subschema in subschemas:
            measure(subschema)


def _readings(text: str, named_draft: int | None) -> Iterator[tuple[str, int, list[Reread]]]:
    """Each way to read the schema, the most literal first: its text, its draft and what was changed."""
    draft = named_draft or 2020
    yield text, draft, []
    rereads = reread(root := json.loads(text))
    yield (repaired := _as_text(root)), draft, rereads
    # Tuples under `items` and anchors in `$id` belong to older drafts, and often come without a `$schema`.
    for other in (2019, 7):
        change = Reread("", "$schema", f"the schema does not follow the draft that it names, and is read as {other}")
        yield repaired, other, [*rereads, change] if named_draft else rereads
    if not named_draft:
        yield text, 4, []


def _as_text(schema: Any) -> str:
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
        num_bytes = len(text.encode())
    except (TypeError, ValueError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from None
    if num_bytes > limits.MAX_BYTES:
        raise SchemaLimitError(f"the schema is larger than {limits.MAX_BYTES:,} bytes")
    return text


def _malformed(error: jsonschema_rs.ValidationError, path: str) -> SchemaError:
    return SchemaError(error.message[:300], pointer(path, *error.instance_path), last_keyword(error.instance_path))


def _too_deep(path: str) -> SchemaError:
    return SchemaLimitError(f"the schema nests deeper than {limits.MAX_NESTING} levels", path)


def _join(base_uri: str, reference: str, path: str, keyword: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base_uri, unquote(reference[1:])
    try:
        uri, fragment = urldefrag(urljoin(base_uri, reference))
    except ValueError:
        raise SchemaError(f"{reference[:200]!r} is not a URI", path, keyword) from None
    if len(uri) > limits.MAX_PATH_LENGTH:
        raise SchemaLimitError(f"a URI is longer than {limits.MAX_PATH_LENGTH:,} characters", path, keyword)
    return uri, unquote(fragment)


def _translate_dialects(raw: dict[str, Any], draft: int) -> None:
    """Restate OpenAPI's `nullable` and exclusive flags as the validator reads them."""
    # One draft, already chosen, covers the whole document.
    raw.pop("$schema", None)
    if raw.get("required") == []:
        del raw["required"]  # Harmless, but draft 4 forbids it.
    if raw.get("nullable") is True and isinstance(types := raw.get("type"), str | list):
        types = [types] if isinstance(types, str) else types
        raw["type"] = types if "null" in types else [*types, "null"]
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if draft > 4 and isinstance(raw.get(flag), bool) and raw.pop(flag) and bound in raw:
            raw[flag] = raw.pop(bound)


def _strict_pattern(pattern: str, path: str, keyword: str) -> str:
    path = pointer(path, keyword)
    if len(pattern) > limits.MAX_PATTERN_LENGTH:
        raise SchemaLimitError(f"a pattern is longer than {limits.MAX_PATTERN_LENGTH:,} characters", path, keyword)
    if not satisfies(pattern, "format", "regex"):
        with contextlib.suppress(PatternError):
            pattern = respell(pattern)
    if not is_unrolled_within(pattern, limits.MAX_UNROLLED_PATTERN_LENGTH):
        message = f"a pattern's repeats multiply to more than {limits.MAX_UNROLLED_PATTERN_LENGTH:,} characters"
        raise SchemaLimitError(message, path, keyword)
    if compiled_size(pattern) is None:
        raise SchemaError(f"{pattern[:200]!r} is not a regular expression, or is too large to run", path, keyword)
    return pattern
