"""A call format in one vocabulary: which of its markers are tokens, and the patterns that read its calls."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from chat_templates.formats.description import CALL_ID, CALL_ID_PATTERN, CallFormat, Form, Spellings
from chat_templates.formats.markers import Marker
from decoding.vocabulary import Vocabulary


class FormPatterns(NamedTuple):
    """Each matches from a known start. In the heads, group 1 is the tool's name."""

    form: Form
    first_head: re.Pattern[bytes]  # from the opener up to the arguments
    next_head: re.Pattern[bytes]  # from a separator up to the arguments
    before_name: re.Pattern[bytes]  # from the opener or a separator up to the name
    tail: re.Pattern[bytes]
    end: re.Pattern[bytes]  # of a list
    no_calls: re.Pattern[bytes]  # from the opener


class BoundFormat:
    def __init__(self, call_format: CallFormat, vocabulary: Vocabulary) -> None:
        self.format = call_format
        self._vocabulary = vocabulary
        self.markers = [Marker.find(text, vocabulary) for text in call_format.markers]
        tokens = [re.escape(marker.text) for marker in self.markers if marker.token_id is not None]
        self._splitter = re.compile(f"({'|'.join([CALL_ID, *tokens])})")
        forms = call_format.forms
        self.notations = tuple(dict.fromkeys(form.syntax.notation for form in forms))
        marked = dict.fromkeys(opener for form in forms if form.has_marker for opener in form.openers)
        self.openers = [Marker.find(text, vocabulary) for text in marked]
        self.unmarked = next((form for form in forms if not form.has_marker), None)
        self.patterns = [self._patterns(form) for form in forms]
        # Jump-forward need not score these. A bare bracket or comma is left out, as it could also be a value's.
        places = (
            p
            for f in forms
            for p in (f.openers, f.before_name, f.after_name, f.after_arguments, f.separators, f.closers)
        )
        frames = {text.strip(" ") for text in itertools.chain(*places, call_format.markers) if re.search(r"\w", text)}
        self.frame_texts = tuple(sorted((text.encode() for text in frames), key=lambda text: (-len(text), text)))

    def marked(self, text: str) -> bytes:
        """A form's text as the parser sees it. It must not hold a call's id."""
        return b"".join(piece.spelling for piece in self.pieces(text) if piece is not None)

    def encode(self, marked: bytes) -> list[int]:
        """The tokens that the parser sees as this text."""
        plain, *others = marked.split(b"\xff")
        tokenize = self._vocabulary.grammar_tokenizer.tokenize_bytes
        token_ids = tokenize(plain)
        for text in others:
            marker = next(marker for marker in self.markers if text.startswith(marker.text.encode()))
            token_ids += [self._vocabulary.control_ids[marker.text], *tokenize(text[len(marker.text) :])]
        return token_ids

    def pieces(self, text: str) -> Iterator[Marker | None]:
        """Plain text, tokens, and None for a call's id."""
        for index, piece in enumerate(self._splitter.split(text)):
            if piece:
                yield (
                    None
                    if piece == CALL_ID
                    else Marker(piece, self._vocabulary.control_ids[piece] if index % 2 else None)
                )

    def _patterns(self, form: Form) -> FormPatterns:
        def regex(spellings: Spellings) -> bytes:
            spelled = [
                b"".join(
                    CALL_ID_PATTERN.encode() if p is None else re.escape(p.spelling) for p in self.pieces(spelling)
                )
                for spelling in spellings
            ]
            return b"(?:%b)" % b"|".join(spelled or [b"(?!)"])

        name = rb"([\w.:/-]+)".join(re.escape(side.encode()) for side in form.name.split("{}")) + regex(form.after_name)
        sources = (
            regex(form.openers) + regex(form.before_name) + name,
            regex(form.separators) + name,
            b"(?:%b%b|%b)%b"
            % (
                regex(form.openers),
                regex(form.before_name),
                regex(form.separators),
                regex((form.name.partition("{}")[0],)),
            ),
            regex(form.after_arguments),
            regex(form.closers),
            regex(form.openers) + regex(form.no_calls),
        )
        return FormPatterns(form, *map(re.compile, sources))
