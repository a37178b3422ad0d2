"""The grammar of a format's calls."""

import re
from collections.abc import Callable, Mapping, Sequence

from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.description import CALL_ID_PATTERN, Form, Spellings
from chat_templates.formats.markers import Marker
from decoding.constraints.schema import Schema
from decoding.constraints.writer import GrammarWriter, Phrases

# Where a call and a JSON answer may both begin, the greedy lexer drops one unless both use the same lexemes.
_JSON_LEXEME = re.compile(r'"\w+"(?:: ?)?|,?\s+|.')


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
        self._values = {n: {name: writer.value(s, n) for name, s in schemas.items()} for n in bound_format.notations}
        self._marked_rests = {
            form: self._rest(form, f"{self._one_of(form.before_name)} {self._call(form)}")
            for form in bound_format.format.forms
            if form.has_marker
        }

    def alone(self) -> str:
        """One call, or one list of calls, with no text before it."""
        writer = self._writer
        options = [
            f"{opener.write(writer)} {self._after(opener, may_be_empty=False)}" for opener in self._format.openers
        ]
        if form := self._format.unmarked:
            openers = self._as_json_lexemes([opener + gap for opener in form.openers for gap in form.before_name])
            after_name = self._as_json_lexemes(form.after_name)
            call = self._call(form, lambda names: f"{self._one_of(names)} {after_name}")
            options.append(f"{openers} {self._rest(form, call)}")
        return writer.group(" | ".join(options))

    def among_text(self) -> str:
        """Free text, with calls anywhere in it. After a call that must be the only one, nothing."""
        call, text = self._text_and_call(bad_starts=[])
        if form := self._format.unmarked:
            # An opener is plain text, and the text continues, unless all up to a declared tool's arguments follows.
            writer, heads = self._writer, [form.before_name, list(map(form.name.format, self._names)), form.after_name]
            first, later = (writer.text_through(form.openers, self._tags, starts) for starts in ([], heads))
            opened = f"{first} {later}*"
            rest = self._rest(form, self._call(form, lambda names: writer.lexeme([heads[0], names, heads[2]])))
            later_call, later_text = self._text_and_call(bad_starts=heads)
            call, text = f"{call} | {opened} ({rest} | {later_call})", f"({text} | {opened} {later_text})"
        return f"({call})* {text}" if self._is_parallel else f"{call} | {text}"

    def _text_and_call(self, bad_starts: Phrases) -> tuple[str, str]:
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
        forms = [form for form in self._marked_rests if opener.text in form.openers]
        empty = [self._one_of(form.no_calls) for form in forms if may_be_empty and form.no_calls]
        return f"({' | '.join([*(self._marked_rests[form] for form in forms), *empty])})"

    def _rest(self, form: Form, first_call: str) -> str:
        """The first call, any others in its list, and the list's end."""
        more = f"({self._one_of(form.separators)} {self._call(form)})*" if form.separators and self._is_parallel else ""
        return self._writer.group(f"{first_call} {more} {self._one_of(form.closers)}")

    def _call(self, form: Form, write_head: Callable[[Spellings], str] | None = None) -> str:
        """From a tool's name to the call's end. `write_head` writes some tools' names, up to their arguments."""
        writer, after_name = self._writer, self._one_of(form.after_name)
        names: dict[str, Spellings] = {}  # tools with equal arguments share them, which keeps an Outlines index small
        for name, value in self._values[form.syntax.notation].items():
            names[value] = (*names.get(value, ()), form.name.format(name))
        write_head = write_head or (lambda names: f"({' | '.join(map(writer.literal, names))}) {after_name}")
        tools = " | ".join(f"{write_head(spelled)} {value}" for value, spelled in names.items())
        return writer.group(f"({tools}) {self._one_of(form.after_arguments)}")

    def _as_json_lexemes(self, texts: Sequence[str]) -> str:
        split = (" ".join(map(self._writer.literal, _JSON_LEXEME.findall(text) or [""])) for text in texts)
        return self._writer.group(" | ".join(split))

    def _one_of(self, spellings: Spellings) -> str:
        writer = self._writer
        options = [
            " ".join(writer.regex(CALL_ID_PATTERN) if p is None else p.write(writer) for p in self._format.pieces(text))
            for text in spellings
        ]
        return writer.group(" | ".join(options)) if len(options) > 1 else "".join(options)
