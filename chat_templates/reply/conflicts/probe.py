"""Follows the model while it writes on without the mask, from a token that the mask overruled."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from chat_templates.events import Conflict
from chat_templates.formats.arguments.as_json import JSON
from chat_templates.formats.bound import BoundFormat, FormPatterns
from chat_templates.formats.description import CALL_ID
from chat_templates.grammar.turn import TurnGrammar
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts.judge import Judge, Place, Repair
from chat_templates.reply.conflicts.same_meaning import namesakes
from chat_templates.reply.parser import TurnParser
from chat_templates.request import TurnRequest
from decoding.constraints.schema import Violation

MAX_PROBE_TOKENS = 256

_NAME = re.compile(rb"""[^\n"'()<>\[\]{},\xff]*""")
_SCALAR_START = re.compile(rb'["0-9-]')
# Group 1 is a string, which may be open, and group 2 a separator that takes a space.
_SPACING = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|([,:])\s*|\s+')

# Whether the grammar takes this text from the start of the open call or answer. With True, as the reply's end.
Accepts = Callable[[bytes, bool], bool]


@dataclass
class Probe:
    """Its text and its repair both begin at the start of the open call or answer."""

    text: bytes
    judge: Callable[[bytes, bool], Repair | None]  # from the text, and whether the model will write no more
    num_tokens: int = 0
    is_final: bool = False

    def verdict(self) -> Repair | None:
        return self.judge(self.text + b"\n" * self.is_final, self.is_final)  # the line break ends a number


class ProbePlanner:
    """Tells overrules that can change a meaning from those that cannot."""

    def __init__(self, request: TurnRequest, grammar: TurnGrammar, calls: BoundFormat) -> None:
        self._grammar = grammar
        self._calls = calls
        self._declared_names = [tool.name for tool in request.tools]
        # Otherwise the client has chosen the tool.
        self._model_picks_tool = request.tool_choice.mode == "auto" or len(grammar.tool_schemas) > 1

    def for_overrule(self, parser: TurnParser, wanted: bytes, picked: bytes, accepts: Accepts) -> Probe | None:
        if (text := parser.open_text) is None:
            return None
        located = self._locate(parser, text + wanted, (len(text), len(text + wanted)), None, accepts)
        if located is None:
            return self._for_name(text, wanted)
        place, start, judge = located
        if place.syntax.is_json:
            openings = [(text + token)[start:].lstrip()[:1] for token in (wanted, picked)]
            if openings[0] != openings[1] and not all(map(_SCALAR_START.match, openings)):
                return None  # the mask opens the JSON
            respaced = _respaced(text, wanted, picked, parser.is_in_string)
            if respaced is not None and accepts(text + respaced, False):
                return None
        return Probe(text + wanted, judge)

    def for_failed_check(self, parser: TurnParser, violation: Violation, accepts: Accepts) -> Probe:
        text = parser.open_text or b""
        located = self._locate(parser, text, None, violation, accepts)
        assert located is not None
        return Probe(text, located[2])

    def is_still_steered(self, parser: TurnParser, num_given_bytes: int) -> bool:
        """Whether the key or the string that the mask is leading the model through is still open."""
        text = parser.open_text or b""
        if (located := self._locate(parser, text, (0, 0), None, lambda *_: True)) is None:
            return False
        place, start, _ = located
        return not any(
            p.is_complete and start + p.stop > num_given_bytes for p in place.syntax.outline(text[start:]).pieces
        )

    def _locate(
        self,
        parser: TurnParser,
        text: bytes,
        span: tuple[int, int] | None,
        violation: Violation | None,
        accepts: Accepts,
    ) -> tuple[Place, int, Callable[[bytes, bool], Repair | None]] | None:
        """The arguments or the answer that the text ends in, where they start, and their judge."""
        schemas, name, syntax, start, tail = self._grammar.tool_schemas, None, JSON, 0, b""
        heads = ((p, head.match(text)) for p in self._calls.patterns for head in (p.first_head, p.next_head))
        call = next(((p, found) for p, found in heads if found and found[1].decode() in schemas), None)
        if call is not None and not parser.is_in_answer:
            form, name, start = call[0].form, call[1][1].decode(), call[1].end()
            syntax, tail = form.syntax, self._calls.marked(form.after_arguments[0])
        elif not (parser.is_in_answer or parser.may_begin_answer):
            return None
        schema = self._grammar.answer_schema if name is None else schemas[name]
        assert schema is not None
        head, inner_span = text[:start], violation.span if violation else (0, 0)
        if span is not None:
            inner_span = max(span[0] - start, 0), span[1] - start
        place = Place(name, schema, syntax, inner_span, violation, lambda value, is_end: accepts(head + value, is_end))

        def judge(text: bytes, is_final: bool) -> Repair | None:
            # Within arguments, a marker token is only its name.
            if (repair := Judge(place, text[start:].replace(b"\xff", b""), is_final).verdict()) is None:
                return None
            return replace(
                repair, text=head + repair.text + tail * repair.is_whole, is_whole=repair.is_whole and name is None
            )

        return place, start, judge

    def _for_name(self, text: bytes, wanted: bytes) -> Probe | None:
        leads = [(found.end(), p) for p in self._calls.patterns if (found := p.before_name.match(text + wanted))]
        if not leads or not self._model_picks_tool:
            return None
        start, patterns = max(leads, key=lambda lead: lead[0])
        stop = _name_end(text + wanted, start)
        if stop == start or stop < len(text):  # before the name or after it, there are only separators
            return None
        return Probe(text + wanted, lambda text, is_final: self._judge_name(patterns, text, start))

    def _judge_name(self, patterns: FormPatterns, text: bytes, start: int) -> Repair | None:
        if (stop := _name_end(text, start)) == len(text):
            return None
        ending = patterns.form.name.partition("{}")[2]
        wanted = (
            (text[start:stop].decode(errors="replace") + ending[-1:]).removesuffix(ending).removesuffix(ending[-1:])
        )
        names = [wanted] if wanted in self._declared_names else namesakes(wanted, self._grammar.tool_schemas)
        if len(names) != 1 or names[0] not in self._grammar.tool_schemas:
            cause = "this tool cannot be called now" if wanted in self._declared_names else "there is no such tool"
            raise ConflictError(Conflict(wanted, "", "name", cause, wanted, "failed"), {})
        after_name = next(text for text in patterns.form.after_name if CALL_ID not in text)
        repair = Repair(text[:start] + names[0].encode() + self._calls.marked((ending + after_name).rstrip(" ")))
        if names[0] != wanted:
            conflict = Conflict(wanted, "", "name", f"the name is spelled {names[0]}", wanted, "respelled", names[0])
            repair.reviews.append(lambda _: conflict)
        return repair


def _name_end(text: bytes, start: int) -> int:
    found = _NAME.match(text, start)
    return found.end() if found else start


def _respaced(text: bytes, wanted: bytes, picked: bytes, is_in_string: bool) -> bytes | None:
    """The wanted token in the mask's spacing, if that is all that sets it apart from the picked one.

    A model that indents its JSON is overruled at every separator, and a probe for each would be slow.
    """
    before = b'"' if is_in_string else text[-1:] if text.endswith((b",", b":")) else b""
    tidy = _SPACING.sub(lambda m: m[1] or (m[2] + b" " if m[2] else b""), before + wanted)[len(before) :].rstrip(b" ")
    if tidy.startswith(picked.rstrip(b" ")):
        return tidy
    # Whitespace after a value means that its container ends. Elsewhere, a key or a value opens.
    is_opening = (text + wanted).rstrip().endswith((b"{", b"[", b",", b":"))
    rest = picked[len(tidy) :].strip().strip(b'"{[' if is_opening else b"]}")
    return tidy if picked.startswith(tidy) and wanted[-1:].isspace() and not rest else None
