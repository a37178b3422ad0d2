"""Tells overrules that can change a meaning from those that cannot, and starts a probe for the first kind."""

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from chat_templates.events import Conflict
from chat_templates.formats.arguments.as_json import JSON
from chat_templates.formats.arguments.syntax import Syntax
from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.description import CALL_ID, Form
from chat_templates.grammar.turn import TurnGrammar
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts.given_texts import GivenTexts
from chat_templates.reply.conflicts.judge import Judge, Verdict
from chat_templates.reply.conflicts.probe import Probe
from chat_templates.reply.conflicts.repair import Accepts, OpenValue, Repair
from chat_templates.reply.conflicts.same_meaning import equivalent_names
from chat_templates.reply.parser import TurnParser
from chat_templates.request import TurnRequest
from decoding.constraints.schema import Schema, Violation
from decoding.job import FinishReason

_NAME = re.compile(rb"""[^\n"'()<>\[\]{},\xff]*""")
_SCALAR_START = re.compile(rb'["0-9-]')
# Group 1 is a string, which may be open, and group 2 a separator that takes a space.
_SPACING = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|([,:])\s*|\s+')


class _Frame(NamedTuple):
    """Whose arguments are open, and the format's text around them. An answer has no such text."""

    tool_name: str | None
    schema: Schema
    syntax: Syntax = JSON
    head: bytes = b""
    tail: bytes = b""


class ProbePlanner:
    """Texts, and what `accepts` takes, begin at the start of the open call or answer."""

    def __init__(self, request: TurnRequest, grammar: TurnGrammar, calls: BoundFormat, given: GivenTexts) -> None:
        self._grammar = grammar
        self._calls = calls
        self._declared_names = [tool.name for tool in request.tools]
        self._given = given
        self._requires_call = request.tool_choice.mode == "required"
        # Otherwise the client has chosen the tool.
        self._model_picks_tool = request.tool_choice.mode == "auto" or len(grammar.tool_schemas) > 1

    def for_overrule(self, parser: TurnParser, wanted: bytes, picked: bytes, accepts: Accepts) -> Probe | None:
        """The probe's text does not yet have the wanted token."""
        if (text := parser.open_text) is None:
            return None
        if (frame := self._frame(parser, text + wanted)) is None:
            return self._for_name(text, wanted)
        start = len(frame.head)
        if frame.syntax.is_json:
            first_bytes = [(text + token)[start:].lstrip()[:1] for token in (wanted, picked)]
            if first_bytes[0] != first_bytes[1] and not all(map(_SCALAR_START.match, first_bytes)):
                return None  # the mask opens the JSON
            respaced = _respaced(text, wanted, picked, parser.is_in_string)
            if respaced is not None and accepts(text + respaced, False):
                return None
        span = max(len(text) - start, 0), len(text + wanted) - start
        return self._for_value(text, frame, span, None, accepts)

    def for_failed_check(self, parser: TurnParser, violation: Violation, accepts: Accepts) -> Probe:
        text = parser.open_text or b""
        frame = self._frame(parser, text)
        assert frame is not None
        probe = self._for_value(text, frame, violation.span, violation, accepts)
        probe.finish_reason = "stop" if parser.is_finished else None
        return probe

    def is_still_steered(self, parser: TurnParser, num_repair_bytes: int) -> bool:
        """Whether the key or the string that the mask is leading the model through is still open."""
        text = parser.open_text or b""
        if (frame := self._frame(parser, text)) is None:
            return False
        pieces = frame.syntax.outline(text[len(frame.head) :], frame.schema).pieces
        return not any(piece.is_complete and len(frame.head) + piece.stop > num_repair_bytes for piece in pieces)

    def _frame(self, parser: TurnParser, text: bytes) -> _Frame | None:
        """None if the text ends before any arguments or answer."""
        for patterns in () if parser.is_in_answer else self._calls.patterns:
            found = patterns.first_head.match(text) or patterns.next_head.match(text)
            if found and (name := found[1].decode()) in self._grammar.tool_schemas:
                form, schema = patterns.form, self._grammar.tool_schemas[name]
                return _Frame(name, schema, form.syntax, found[0], self._calls.marked(form.after_arguments[0]))
        answer_schema = self._grammar.answer_schema
        return (
            _Frame(None, answer_schema) if answer_schema and (parser.is_in_answer or parser.may_begin_answer) else None
        )

    def _for_value(
        self, text: bytes, frame: _Frame, span: tuple[int, int], violation: Violation | None, accepts: Accepts
    ) -> Probe:
        name, schema, syntax, head, tail = frame

        def accepts_value(text: bytes, is_end: bool) -> bool:
            return accepts(head + text, is_end)

        is_demanded = self._requires_call or name is None
        value = OpenValue(name, schema, syntax, span, violation, accepts_value, self._given, is_demanded)

        def judge(text: bytes, finish_reason: FinishReason | None) -> Verdict:
            # Within arguments, a marker token is only its name.
            verdict = Judge(value, text[len(head) :].replace(b"\xff", b""), finish_reason).verdict()
            if not isinstance(verdict, Repair):
                return verdict
            if name is not None and verdict.is_whole:  # the turn may go on after a call
                return replace(verdict, text=head + verdict.text + tail, is_whole=False)
            return replace(verdict, text=head + verdict.text)

        return Probe(text, judge)

    def _for_name(self, text: bytes, wanted: bytes) -> Probe | None:
        own = text + wanted
        starts = [(found.end(), p.form) for p in self._calls.patterns if (found := p.before_name.match(own))]
        if not starts or not self._model_picks_tool:
            return None
        start, form = max(starts, key=lambda pair: pair[0])
        stop = _name_end(own, start)
        if not own[start:stop].strip() or stop < len(text):  # before the name or after it, there are only separators
            return None
        return Probe(text, partial(self._judge_name, form, start))

    def _judge_name(self, form: Form, start: int, text: bytes, finish_reason: FinishReason | None) -> Repair | None:
        if (stop := _name_end(text, start)) == len(text) and finish_reason is None:
            return None
        ending = form.name.partition("{}")[2]  # such as `"` or `.call(`, whose last sign is never read as a name's
        wanted = text[start:stop].decode(errors="replace").removesuffix(ending.removesuffix("\n")[:-1])
        names = [wanted] if wanted in self._declared_names else equivalent_names(wanted, self._grammar.tool_schemas)
        if len(names) != 1 or names[0] not in self._grammar.tool_schemas:
            cause = "this tool cannot be called now" if wanted in self._declared_names else "there is no such tool"
            raise ConflictError(Conflict(wanted, "", "name", cause, wanted, "failed"), {})
        after_name = next(text for text in form.after_name if CALL_ID not in text)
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
    if text[-1:].isdigit() and wanted == b" " and not is_in_string:  # as in 1 000
        return None
    before = b'"' if is_in_string else text[-1:] if text.endswith((b",", b":")) else b""
    tidy = _SPACING.sub(lambda m: m[1] or (m[2] + b" " if m[2] else b""), before + wanted)[len(before) :].rstrip(b" ")
    if tidy.startswith(picked.rstrip(b" ")):
        return tidy
    if not (picked.startswith(tidy) and wanted[-1:].isspace()):
        return None
    # Whitespace after a value means that its container ends, but no outer one. Elsewhere, a key or a value opens.
    surplus = picked[len(tidy) :].strip()
    is_opening = (text + wanted).rstrip().endswith((b"{", b"[", b",", b":"))
    return tidy if (not surplus.strip(b'"{[') if is_opening else surplus in (b"", b"]", b"}")) else None
