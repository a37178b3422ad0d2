"""jsonschema-rs, set up the same way for the final check and for the compiler's own questions."""

import contextlib
import functools
from typing import Any

import jsonschema_rs

from decoding.constraints.schema import limits
from decoding.constraints.schema.memo import memoized
from decoding.constraints.schema.string_formats import KNOWN_FORMATS

_CLASSES: dict[int, Any] = {
    4: jsonschema_rs.Draft4Validator,
    6: jsonschema_rs.Draft6Validator,
    7: jsonschema_rs.Draft7Validator,
    2019: jsonschema_rs.Draft201909Validator,
    2020: jsonschema_rs.Draft202012Validator,
}
# Patterns without lookaround or backreferences run in linear time. The others give up after this many steps.
_MAX_BACKTRACKS = 200_000
_PATTERN_SIZES = (20_000, 500_000, limits.MAX_PATTERN_BYTES)
# "Ann <ann@example.com>" is no address to other validators.
_EMAIL_OPTIONS = jsonschema_rs.EmailOptions(allow_display_text=False)


def build_validator(
    schema: Any, draft: int, max_pattern_bytes: int = limits.MAX_PATTERN_BYTES
) -> jsonschema_rs.Validator:
    # Generators write `uuid` under draft 7, which predates it. A known format counts under every draft.
    formats = {name: _format_validator(name).is_valid for name in KNOWN_FORMATS} if draft < 2019 else None
    return _CLASSES[draft](
        schema,
        formats=formats,
        validate_formats=True,
        offline=True,
        pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=_MAX_BACKTRACKS, size_limit=max_pattern_bytes),
        email_options=_EMAIL_OPTIONS,
    )


@functools.cache
def _format_validator(name: str) -> jsonschema_rs.Validator:
    return build_validator({"format": name}, 2020)


@memoized
def _pattern_validator(pattern: str) -> jsonschema_rs.Validator:
    return build_validator({"pattern": pattern}, 2020)


@functools.cache
def meta_validator(draft: int) -> jsonschema_rs.Validator:
    """Validates schemas of the draft."""
    name = {2019: "draft/2019-09/schema", 2020: "draft/2020-12/schema"}.get(draft)
    uri = f"https://json-schema.org/{name}" if name else f"http://json-schema.org/draft-0{draft}/schema#"
    return _CLASSES[draft]({"$ref": uri}, validate_formats=False, offline=True)


def satisfies(text: str, keyword: str, argument: str) -> bool:
    """Whether a string meets a `pattern` or a `format`."""
    if keyword == "format":
        return argument not in KNOWN_FORMATS or _format_validator(argument).is_valid(text)
    return _pattern_validator(argument).is_valid(text)


@memoized
def compiled_size(pattern: str) -> int | None:
    """A bound on the bytes that a pattern takes in a validator. None if it is malformed or too large."""
    for size in _PATTERN_SIZES:
        with contextlib.suppress(ValueError):
            build_validator({"pattern": pattern}, 2020, size)
            return size
    return None
