"""A schema as a regex. Outlines writes the objects, arrays and unions; the values inside them are written here.

Outlines' own values are narrower than their schemas (no `1e5`, no time zone, no key in `{}`), so its mask would
change what a call says. These are at least as wide, and the final check does the rest.
"""

import json
import re
import secrets
from typing import Any

from outlines_core import json_schema

MAX_FREE_DEPTH = 3  # of containers in a value that has no schema; a regex cannot count brackets

_WHOLE = r"-?(?:0|[1-9][0-9]*)"
_NUMBER = rf"{_WHOLE}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_INTEGER = rf"{_WHOLE}(?:\.0+|(?:\.[0-9]+)?[eE]\+?[0-9]+)?"
_STRING = r'"(?:[^"\\\x00-\x1F]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_SCALAR = f"{_STRING}|{_NUMBER}|true|false|null"

# Patterns made only of parts that cannot match a quote, a backslash or a control character.
_SAFE_PATTERN = re.compile(
    r"(?:\\[dw.+\-]|[\w /:@,|()*+?{}\-]|\[(?:a-z|A-Z|a-f|A-F|\d-\d|\\[dw.\-]|[\w /:@,.+](?!-[^\]]))+-?\])*+", re.ASCII
)
_GROUP = re.compile(r"\([^()]*\)")


def _free_value(depth: int) -> str:
    """Commas and brackets are loose: written exactly, each level would hold the next four times."""
    if depth == 0:
        return f"(?:{_SCALAR})"
    return rf"(?:{_SCALAR}|[\[{{](?:{_free_value(depth - 1)}(?:[,:] )?)*[\]}}])"


def _listed(item: str) -> str:
    return f"(?:{item}(?:, {item})*)?"


_ANY = _free_value(MAX_FREE_DEPTH - 1)
_ANY_OBJECT = rf"\{{{_listed(f'{_STRING}: {_ANY}')}\}}"


def schema_regex(schema: Any) -> str:
    """With the separators that templates use."""
    values: dict[str, str] = {}  # regexes, by the constants that stand in for them

    def stand_in(regex: str) -> dict[str, str]:
        values[name := secrets.token_hex(16)] = regex
        return {"const": name}

    def widen(node: Any) -> Any:
        if not isinstance(node, dict):
            return stand_in(_ANY)
        if isinstance(types := node.get("type"), list):
            return {"anyOf": [widen(node | {"type": name}) for name in types]}
        if (regex := _value_regex(node)) is not None:
            return stand_in(regex)
        kept = dict(node)
        for keyword, value in node.items():
            if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
                kept[keyword] = {name: widen(child) for name, child in value.items()}
            elif keyword in ("anyOf", "oneOf", "allOf"):
                kept[keyword] = list(map(widen, value))
            elif keyword in ("items", "additionalProperties"):
                kept[keyword] = widen(value)
        if not node.get("properties"):
            kept.pop("properties", None)
        return {"items": stand_in(_ANY)} | kept if node.get("type") == "array" else kept

    gap = f"(?:{secrets.token_hex(8)})"
    regex = json_schema.build_regex_from_schema(json.dumps(widen(schema)), gap).replace(json_schema.STRING, _STRING)
    regex = re.sub(f"(?<=[,:]){re.escape(gap)}", " ", regex).replace(gap, "")
    return re.sub('"([0-9a-f]{32})"', lambda found: f"(?:{values.get(found[1], found[0])})", regex)


def _value_regex(node: dict[str, Any]) -> str | None:
    """None for a node that Outlines writes."""
    if "const" in node or "enum" in node:
        options = [node["const"]] if "const" in node else node["enum"]
        return "|".join(dict.fromkeys(map(_spellings, options))) or _ANY
    # Outlines joins the branches of `allOf` end to end, and takes `prefixItems` for the whole array.
    if "prefixItems" in node or (len(node.get("allOf", ())) > 1 and not node.get("properties")):
        return _ANY
    if node.get("properties") or not node.keys().isdisjoint(("$ref", "anyOf", "oneOf", "allOf")):
        return None
    match node.get("type"):
        case "string":
            return _string_regex(node.get("pattern", ""))
        case "integer":
            return _INTEGER
        case "number":
            return _NUMBER
        case "object" if "patternProperties" in node or node.get("additionalProperties", True) in (True, {}):
            return _ANY_OBJECT
        case "object" if node["additionalProperties"] is False:
            return r"\{\}"
        case None:
            return _ANY
    return None


def _spellings(value: Any) -> str:
    if isinstance(value, float) or (type(value) is int and abs(value) >= 1000):
        return _NUMBER  # 0.0001 is also 1e-4
    texts = dict.fromkeys(json.dumps(value, ensure_ascii=is_ascii) for is_ascii in (False, True))
    return "|".join(map(escape, texts)) + (r"(?:\.00?)?" if type(value) is int else "")


def _string_regex(pattern: str) -> str:
    """A pattern is pasted between the quotes only if it covers the whole string, and cannot leave it."""
    body = outside = pattern[1:-1]
    while (shorter := _GROUP.sub("", outside)) != outside:
        outside = shorter
    is_whole = pattern.startswith("^") and pattern.endswith("$") and "|" not in outside
    is_safe = _SAFE_PATTERN.fullmatch(body) and "(?" not in body.replace("(?:", "")
    return f'"(?-u:{body})"' if is_whole and is_safe else _STRING


def escape(text: str) -> str:
    return re.sub("[^0-9A-Za-z]", lambda char: rf"\x{{{ord(char[0]):x}}}", text)
