"""The final check: a finished value against the client's schema, by a library that shares nothing with the mask."""

import json
import math
import re
from typing import Any

import jsonschema_rs

from decoding.constraints.schema import limits
from decoding.constraints.schema.document import Document
from decoding.constraints.schema.errors import Violation

Path = tuple[str | int, ...]
Span = tuple[int, int]

_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[^\s\[\]{}:,"]++')
_MAX_MESSAGE_LENGTH = 300


def check(document: Document, text: bytes) -> Violation | None:
    try:
        source = text.decode()
        instance = json.loads(source)
    except UnicodeDecodeError as error:
        return Violation((), "json", "the value is not UTF-8", (error.start, error.end))
    except json.JSONDecodeError as error:
        start = len(error.doc[: error.pos].encode())
        return Violation((), "json", f"the value is not JSON: {error.msg}", (start, len(text)))
    except (ValueError, RecursionError):
        return Violation((), "json", "the value has too many digits or levels", (0, len(text)))
    spans = _SpanIndex()
    if violation := spans.read(text):
        return violation
    if document.validator.is_valid(instance):
        return None
    if _is_cheap_to_explain(document, instance):
        try:
            document.validator.validate(instance)
        except jsonschema_rs.ValidationError as error:
            return _locate(_most_specific(error), spans)
    return Violation((), "schema", "the value does not satisfy the schema", spans.values[()])


def _is_cheap_to_explain(document: Document, instance: Any) -> bool:
    """To report an error, the validator retries each branch at each level: exponential work in a recursive union."""
    pending = [(document.subschema(document.root), instance)] if isinstance(document.root, dict) else []
    budget = limits.Budget(limits.MAX_REPORT_EVALUATIONS)
    while pending:
        subschema, value = pending.pop()
        applied = [(other, value) for other in subschema.in_place]
        if isinstance(value, dict):
            declared = subschema.keywords.get("properties", {})
            applied += [
                (document.subschema(declared[key]), item)
                for key, item in value.items()
                if isinstance(declared.get(key), dict)
            ]
        if isinstance(value, dict | list):
            items = value.values() if isinstance(value, dict) else value
            applied += [(other, item) for other in subschema.for_any_member for item in items]
        if not budget.spend(len(applied)):
            return False
        pending += applied
    return True


class _SpanIndex:
    """Where each value and key lies in well-formed JSON."""

    def __init__(self) -> None:
        self.values: dict[Path, Span] = {}
        self.keys: dict[Path, Span] = {}

    def read(self, text: bytes) -> Violation | None:
        """Returns the first thing that `json.loads` lets pass and a client's parser may not."""
        # For each open container: its path, its start, and its next index or pending key (None before a key).
        stack: list[tuple[Path, int]] = []
        steps: list[str | int | None] = []
        for match in _TOKEN.finditer(text):
            token, span = match[0], match.span()
            if token in (b"]", b"}"):
                (path, start), _ = stack.pop(), steps.pop()
                self.values[path] = start, span[1]
                continue
            path = stack[-1][0] if stack else ()
            if token.startswith(b'"') and b"\\u" in token and re.search("[\ud800-\udfff]", json.loads(token)):
                return Violation(path, "json", "a string holds a lone surrogate", span)
            if steps:
                if (step := steps[-1]) is None:
                    key = steps[-1] = json.loads(token)
                    if (*path, key) in self.keys:
                        return Violation((*path, key), "json", f"the key {key!r} is repeated", span)
                    self.keys[(*path, key)] = span
                    continue
                path = (*path, step)
                steps[-1] = step + 1 if isinstance(step, int) else None
            if token in (b"[", b"{"):
                if len(stack) >= limits.MAX_VALUE_NESTING:
                    message = f"the value nests deeper than {limits.MAX_VALUE_NESTING} levels"
                    return Violation(path, "json", message, span)
                stack.append((path, span[0]))
                steps.append(0 if token == b"[" else None)
            elif token[0] not in b'"tfn' and not token.lstrip(b"-").isdigit() and not math.isfinite(float(token)):
                return Violation(path, "json", "a number is not finite", span)
            else:
                self.values[path] = span
        return None


def _most_specific(error: jsonschema_rs.ValidationError) -> jsonschema_rs.ValidationError:
    """Of a union that no branch satisfies, the error in the branch that came closest."""
    kind = error.kind
    if not isinstance(kind, kind.AnyOf | kind.OneOfNotValid):
        return error

    def closeness(errors: list[jsonschema_rs.ValidationError]) -> tuple[bool, int, int]:
        is_other_branch = any(e.kind.name in ("type", "const", "enum") for e in errors)
        return not is_other_branch, -len(errors), len(errors[0].instance_path)

    closest = max(filter(None, kind.context), key=closeness, default=None)
    return _most_specific(closest[0]) if closest else error


def _locate(error: jsonschema_rs.ValidationError, spans: _SpanIndex) -> Violation:
    # The validator reports a key like "0" as an index, so the spans decides which it is.
    path: Path = ()
    for step in error.instance_path:
        path = (*path, step if (*path, step) in spans.values else str(step))
    kind, span = error.kind, spans.values.get(path, spans.values[()])
    if isinstance(kind, kind.AdditionalProperties | kind.UnevaluatedProperties):
        span = min(spans.keys[(*path, key)] for key in kind.unexpected)
    elif isinstance(kind, kind.PropertyNames):
        span = spans.keys.get((*path, str(kind.error.instance)), span)
    elif isinstance(kind, kind.MaxProperties):
        span = sorted(at for key, at in spans.keys.items() if key[:-1] == path)[kind.limit]
    elif isinstance(kind, kind.MaxItems | kind.AdditionalItems):
        span = spans.values[(*path, kind.limit)]
    elif isinstance(kind, kind.UniqueItems):
        span = spans.values.get((*path, _first_repeat(error.instance)), span)
    elif isinstance(kind, kind.FalseSchema):
        span = spans.keys.get(path, span)
    return Violation(path, kind.name, error.message[:_MAX_MESSAGE_LENGTH], span)


def _first_repeat(items: Any) -> int:
    seen = set()
    for index, item in enumerate(map(_identity, items)):
        if item in seen:
            return index
        seen.add(item)
    return -1


def _identity(value: Any) -> object:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return "array", *map(_identity, value)
    return isinstance(value, bool), value
