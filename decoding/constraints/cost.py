"""Tells which regexes and schemas are plainly cheap, from their text alone and in linear time.

Whatever is not recognised counts as costly. That refuses nothing: it only means a trial in a worker process.
"""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

_MAX_REGEX_LENGTH = 1_000
_MAX_REGEX_SIZE = 10_000
_MAX_SIZE = 100_000
_MAX_FORCED_BYTES = 2_000
_MAX_DEPTH = 100
_OBJECT_SIZE = 30
_UNICODE_CLASS_SIZE = 100  # such as \p{L}, which has hundreds of ranges

_ESCAPE = r"\\[pPxu]\{[\w=]*\}|\\."
_REGEX_TOKEN = re.compile(
    rf"""(?P<flags>\(\?[ims]+\))
    | (?P<open>\((?!\?) | \(\?(?:[ims]*:|<?[=!]|P?<\w+>))
    | (?P<close>\))
    | \{{(?P<least>[0-9]{{1,9}})(?:,(?P<most>[0-9]{{0,9}}))?\}}
    | (?P<set>\[\^?+(?:{_ESCAPE}|[^\\\[\]])++\] | \\[pP](?:\{{[\w=]*\}})?)
    | (?P<plain>{_ESCAPE} | [^\\(\[{{])
    | (?P<unknown>.)""",
    re.VERBOSE | re.DOTALL,
)
_IGNORES_CASE = re.compile(r"\(\?[ms]*i")
_WIDE_SET = re.compile(r"\\[pPxuUDSW]|[^\x00-\x7f]")
_ANNOTATIONS = frozenset({"description", "title", "$comment"})


class Cost(NamedTuple):
    size: float  # with counted repetitions and references written out
    forced_bytes: float  # an upper estimate of the longest text that has no alternative

    @property
    def is_cheap(self) -> bool:
        return self.size <= _MAX_SIZE and self.forced_bytes <= _MAX_FORCED_BYTES


# Floats, as is every sum with it: a cost that multiplies out then becomes infinite, where an int would overflow.
_FREE = Cost(0.0, 0.0)
_UNKNOWN = Cost(math.inf, math.inf)


def text_cost(text: str) -> Cost:
    return Cost(len(text), len(text))


def choice_cost(options: Iterable[Cost]) -> Cost:
    sizes, forced = zip(_FREE, *options, strict=True)
    return Cost(sum(sizes), max(forced))


def _total(parts: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(_FREE, *parts, strict=True)))


def regex_cost(pattern: str) -> Cost:
    if len(pattern) > _MAX_REGEX_LENGTH:
        return _UNKNOWN
    groups = [[_FREE]]  # the parts of each open group
    for token in _REGEX_TOKEN.finditer(pattern):
        parts = groups[-1]
        if token["open"]:
            groups.append([_FREE])
        elif token["close"] and len(groups) > 1:
            groups.pop()
            groups[-1].append(_total(parts))
        elif token["least"]:
            least, most = max(float(token["least"]), 1.0), float(token["most"] or 0)
            parts[-1] = Cost(parts[-1].size * max(least, most), parts[-1].forced_bytes * least)
        elif token["set"] and _WIDE_SET.search(token[0]):
            # Folding the case of one wide class takes milliseconds.
            parts.append(_UNKNOWN if _IGNORES_CASE.search(pattern) else Cost(_UNICODE_CLASS_SIZE, 1))
        elif token["close"] or token["unknown"]:
            return _UNKNOWN
        elif not token["flags"] and token[0] not in "?*+":  # a count after these applies to the same part
            parts.append(Cost(1, 1))
    cost = _total(part for parts in groups for part in parts)
    return cost if cost.size <= _MAX_REGEX_SIZE else _UNKNOWN


def schema_cost(document: Any) -> Cost:
    """The document need not be a valid schema, so every member counts, whatever its key."""
    known: dict[int, Cost] = {}

    def cost(node: Any, depth: int) -> Cost:
        if not isinstance(node, dict | list):
            return text_cost(repr(node))
        if depth > _MAX_DEPTH or len(node) > _MAX_SIZE:
            return _UNKNOWN
        if id(node) not in known:
            known[id(node)] = Cost(_OBJECT_SIZE, 0)  # what a recursive reference costs
            if isinstance(node, list):
                known[id(node)] = _total(cost(item, depth + 1) for item in node)
            else:
                size, forced = _total(member(key, value, depth + 1) for key, value in node.items())
                known[id(node)] = Cost(size + _OBJECT_SIZE, forced * _count(node.get("minItems")))
        return known[id(node)]

    def member(key: str, value: Any, depth: int) -> Cost:
        match key, value:
            case "pattern", str():
                return _pattern_cost(value)
            case "patternProperties", dict():
                return _total([*map(_pattern_cost, value), cost(value, depth)])
            case "$ref" | "$dynamicRef" | "$recursiveRef", str():
                target = _follow(document, value)
                return _UNKNOWN if target is None else cost(target, depth)
            case "properties", dict():
                size, forced = _total(cost(child, depth) for child in value.values())
                keys = choice_cost(map(text_cost, value))
                return Cost(size + keys.size, forced + keys.forced_bytes)
            case "$defs" | "definitions", dict():
                return Cost(sum(cost(child, depth).size for child in value.values()), 0)
            case "anyOf" | "oneOf", list():
                return choice_cost(cost(option, depth) for option in value)
            case "enum", list():
                return choice_cost(text_cost(repr(option)) for option in value)
            case "const" | "enum", _:
                return text_cost(repr(value))
            case "minLength", _:
                return Cost(1, _count(value))
            case _, dict() | list():
                return cost(value, depth) if len(key) <= _MAX_FORCED_BYTES else _UNKNOWN
        return _FREE if key in _ANNOTATIONS else Cost(len(key) + len(repr(value)), 0)

    return cost(document, 0)


def _pattern_cost(pattern: str) -> Cost:
    """One validator holds all of a schema's patterns, so together they may be only as large as one regex."""
    size, forced = regex_cost(pattern)
    return Cost(size * _MAX_SIZE / _MAX_REGEX_SIZE, forced)


def _count(value: Any) -> float:
    """A minimum count, which may be in quotes."""
    try:
        return max(1, float(value))
    except (TypeError, ValueError):
        return 1
    except OverflowError:
        return math.inf


def _follow(document: Any, reference: str) -> Any:
    """None unless the reference is a plain pointer into the document."""
    first, *steps = unquote(reference).split("/")
    target = document if first == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = target[int(step)] if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target) else None
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
