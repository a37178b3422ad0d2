"""Builds an Outlines index. This is a job for a `Worker`: a build cannot be interrupted, and may not end."""

import json
import pickle
import re

from llguidance import regex_to_lark
from outlines_core import Index, Vocabulary

from decoding.constraints.constraint import GrammarError, GrammarLimitError
from decoding.constraints.outlines_engine.schema_regex import schema_regex
from decoding.constraints.worker_main import Caps

CAPS = Caps(cpu_s=8, memory_bytes=4 * 2**30)
MAX_INDEX_BYTES = 48 * 2**20  # the server holds the GIL while it loads an index

_OUTER_ANCHORS = re.compile(r"^\^|(?<!\\)\$$")


def build_index(
    regex: str, patterns: dict[str, str], schemas: dict[str, str], token_ids: dict[bytes, list[int]], unused_id: int
) -> bytes:
    """`patterns` and `schemas` map texts to their placeholders in the regex. Returns the serialised index."""
    try:
        parts = {placeholder: _client_regex(pattern) for pattern, placeholder in patterns.items()}
        parts |= {placeholder: schema_regex(json.loads(schema)) for schema, placeholder in schemas.items()}
        for placeholder, part in parts.items():
            regex = regex.replace(placeholder, f"(?-x:{part})")
        source = pickle.dumps(Index(regex, Vocabulary(unused_id, token_ids)))
    except (ValueError, TypeError, AttributeError) as error:  # older drafts leave what is under `$defs` unchecked
        raise GrammarError(f"Outlines refuses this: {str(error)[:300]}") from None
    if len(source) > MAX_INDEX_BYTES:
        raise GrammarLimitError(f"its index is larger than {MAX_INDEX_BYTES >> 20} MiB")
    return source


def _client_regex(pattern: str) -> str:
    try:
        re.compile(pattern)  # unbalanced parentheses would reach into the rest of the grammar
    except (re.error, OverflowError) as error:
        raise GrammarError(f"invalid regex: {error}") from None
    # As under the other engine, \d and \w are ASCII.
    return regex_to_lark(_OUTER_ANCHORS.sub("", pattern), "dw")
