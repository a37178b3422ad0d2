"""Finds likely typing mistakes in a schema. They are valid JSON Schema, so the server ignores them."""

import difflib
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from decoding.constraints.schema.keywords import ALL_KEYWORDS, children
from decoding.constraints.schema.string_formats import KNOWN_FORMATS

# Other dialects' words, which are close to a known one and no mistake.
_DELIBERATE = re.compile(r"x-.*|examples?|id|comment|notes?|defaults?\w+|\$\w+Anchor|\w+Description")
_SYNONYMS = {"min": "minimum", "max": "maximum", "regex": "pattern", "url": "uri", "guid": "uuid"}
# Each word is compared with every known one, so these bound the time.
_MAX_WORDS = 200
_MAX_KNOWN = 500
_MAX_WORD_LENGTH = 64


class _Unknown(NamedTuple):
    kind: str
    word: str
    known: Collection[str]
    path: str


def near_misses(schema: dict[str, Any]) -> Iterator[str]:
    for kind, word, known, path in itertools.islice(_unknown_words(schema, ""), _MAX_WORDS):
        if meant := _closest(word, list(itertools.islice(known, _MAX_KNOWN))):
            yield f"{kind} '{word}' at #{path}: did you mean '{meant}'?"


def _unknown_words(raw: dict[str, Any], path: str) -> Iterator[_Unknown]:
    for key in raw:
        if key not in ALL_KEYWORDS and not _DELIBERATE.fullmatch(key[:_MAX_WORD_LENGTH]):
            yield _Unknown("ignored keyword", key, sorted(ALL_KEYWORDS), path)
    if isinstance(name := raw.get("format"), str) and name not in KNOWN_FORMATS and not name.startswith("uuid"):
        yield _Unknown("ignored format", name, sorted(KNOWN_FORMATS), path)
    if isinstance(properties := raw.get("properties"), dict) and isinstance(required := raw.get("required"), list):
        names = [name for name in required if isinstance(name, str)]
        optional = sorted(properties.keys() - set(names))
        yield from (_Unknown("undeclared required name", n, optional, path) for n in names if n not in properties)
    for _, child_path, child in children(raw, path):
        yield from _unknown_words(child, child_path)


def _closest(word: str, known: list[str]) -> str | None:
    """The known word that differs only in case, separators, the order of its letters, or a letter or two."""
    by_letters = {_letters(other): other for other in known}
    letters = _letters(word)
    matches = [plain for plain in (letters, _SYNONYMS.get(letters)) if plain in by_letters]
    matches += difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.8)
    matches += [plain for plain in by_letters if sorted(plain) == sorted(letters)]
    return by_letters[matches[0]] if matches and matches[0] else None


def _letters(word: str) -> str:
    return re.sub(r"[-_ $]", "", word[:_MAX_WORD_LENGTH].lower())
