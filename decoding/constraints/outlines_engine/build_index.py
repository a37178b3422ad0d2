"""Builds an Outlines index, in a process of its own: a build cannot be interrupted, and may not end.

Run as a module. It reads pickled arguments from standard input, and writes the index or an error's text.
"""

import json
import pickle
import re
import secrets
import sys
from typing import Any

from outlines_core import Index, Vocabulary, json_schema

_MAX_MEMORY_BYTES = 4 * 2**30
_BOUNDED_INTEGER = r"-?(0|[1-9][0-9]{0,18})"
_BOUNDED_NUMBER = _BOUNDED_INTEGER + r"(\.[0-9]{1,17})?([eE][+-]?[0-9]{1,2})?"

# Patterns made only of parts that cannot match a quote, a backslash or a control character.
_SAFE_PATTERN = re.compile(
    r"(?:\\[dw.+\-]|[\w /:@,|()*+?{}\-]|\[(?:a-z|A-Z|a-f|A-F|\d-\d|\\[dw.\-]|[\w /:@,.+](?!-[^\]]))+-?\])*+", re.ASCII
)


def _with_safe_patterns(schema: Any) -> Any:
    """Outlines pastes a pattern between the quotes as it is. One that could leave the string goes to the check."""
    if isinstance(schema, list):
        return [_with_safe_patterns(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: _with_safe_patterns(value) for key, value in schema.items()}
    if isinstance(kept.get("pattern"), str):
        pattern = kept.pop("pattern").removeprefix("^").removesuffix("$")
        if _SAFE_PATTERN.fullmatch(pattern) and "(?" not in pattern.replace("(?:", ""):
            kept["pattern"] = f"(?-u:{pattern})"
    return kept


def schema_regex(schema: Any) -> str:
    """Outlines' regex, with the separators that templates use and a bound on digits."""
    gap = f"(?:{secrets.token_hex(8)})"
    regex = json_schema.build_regex_from_schema(json.dumps(_with_safe_patterns(schema)), gap)
    regex = re.sub(f"(?<=[,:]){re.escape(gap)}", " ", regex).replace(gap, "")
    return regex.replace(json_schema.NUMBER, _BOUNDED_NUMBER).replace(json_schema.INTEGER, _BOUNDED_INTEGER)


def build(regex: str, schemas: dict[str, Any], token_ids: dict[bytes, list[int]], unused_id: int) -> Index | str:
    try:
        for placeholder, schema in schemas.items():
            regex = regex.replace(placeholder, f"(?-x:{schema_regex(schema)})")
        return Index(regex, Vocabulary(unused_id, token_ids))
    except (ValueError, TypeError) as error:
        return str(error)[:300]


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    pickle.dump(build(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
