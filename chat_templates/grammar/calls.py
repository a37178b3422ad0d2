"""The grammar of a format's calls."""

import re
from collections.abc import Mapping

from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.description import CALL_ID_PATTERN, Form, Spellings
from chat_templates.formats.markers import Marker
from decoding.constraints.schema import Schema
from decoding.constraints.writer import GrammarWriter

# Where a call and a JSON answer may both begin, the greedy lexer drops one unless both use the same lexemes.
_JSON_LEXEME = re.compile(r'"\w+"(?:: )?|,?\s+|.')


class CallGrammar:
    """Expressions for calls to some tools, in one grammar."""

    def __init__(
        self, bound_format: BoundFormat, writer: GrammarWriter, schemas: Mapping[str, Schema], is_parallel: bool
    ) -> None:
        self._format = bound_format
        self._writer = writer
        self._is_parallel = is_parallel
        self._names = list(schemas)
        unmarked_openers = bound_format.unmarked.openers if bound_format.unmarked else ()
        self._tags = [*(opener.text for opener in bound_format.openers), *unmarked_openers]
        values = {n: {name: writer.value(s, n) for name, s in schemas.items()} for n in bound_format.notations}
        self._rests = {form: self._rest(form, values[form.syntax.notation]) for form in bound_format.format.forms}

    def alone(self) -> str:
        """One call, or one list of calls, with no text before it."""
        writer = self._writer
        options = [
            f"{opener.write(writer)} {self._after(opener, may_be_empty=False)}" for opener in self._format.openers
        ]
        if form := self._format.unmarked:
            openers = " | ".join(" ".join(map(writer.literal, _JSON_LEXEME.findall(text))) for text in form.openers)
            options.append(f"({openers}) {self._rests[form]}")
        return writer.group(" | ".join(options))

    def among_text(self) -> str:
        """Free text, with calls anywhere in it. After a call that must be the only one, nothing."""
        call, text = self._text_and_call(bad_starts=[])
        if form := self._format.unmarked:
            # An opener that no declared name follows is plain text, and the text continues.
            names = [form.name.format(name) for name in self._names]
            first, later = (self._writer.text_through(form.openers, self._tags, starts) for starts in ([], names))
            opened = f"{first} {later}*"
            later_call, later_text = self._text_and_call(bad_starts=names)
            call, text = f"{call} | {opened} ({self._rests[form]} | {later_call})", f"({text} | {opened} {later_text})"
        return f"({call})* {text}" if self._is_parallel else f"{call} | {text}"

    def _text_and_call(self, bad_starts: list[str]) -> tuple[str, str]:
        """Text that leads to a marker's call, and text that ends the turn."""
        writer, tags = self._writer, self._tags
        text = writer.text_without(tags, bad_starts)
        options = []
        for opener in self._format.openers:
            if opener.token_id is None:
                lead = writer.text_through([opener.text], tags, bad_starts)
            else:
                lead = f"{text} {opener.write(writer)}"
            options.append(f"{lead} {self._after(opener, may_be_empty=True)}")
        return " | ".join(options), text

    def _after(self, opener: Marker, may_be_empty: bool) -> str:
        forms = [form for form in self._rests if form.has_marker and opener.text in form.openers]
        empty = [self._one_of(form.no_calls) for form in forms if may_be_empty and form.no_calls]
        return f"({' | '.join([*(self._rests[form] for form in forms), *empty])})"

    def _rest(self, form: Form, values: dict[str, str]) -> str:
        """All that follows the opener."""
        writer, after_name = self._writer, self._one_of(form.after_name)
        names: dict[str, list[str]] = {}  # tools with equal arguments share them, which keeps an Outlines index small
        for name, value in values.items():
            names.setdefault(value, []).append(writer.literal(form.name.format(name)))
        tools = " | ".join(f"({' | '.join(spelled)}) {after_name} {value}" for value, spelled in names.items())
        call = writer.group(f"({tools}) {self._one_of(form.after_arguments)}")
        more = f"({self._one_of(form.separators)} {call})*" if form.separators and self._is_parallel else ""
        return writer.group(f"{self._one_of(form.before_name)} {call} {more} {self._one_of(form.closers)}")

    def _one_of(self, spellings: Spellings) -> str:
        writer = self._writer
        options = [
            " ".join(writer.regex(CALL_ID_PATTERN) if p is None else p.write(writer) for p in self._format.pieces(text))
            for text in spellings
        ]
        return writer.group(" | ".join(options)) if len(options) > 1 else "".join(options)
