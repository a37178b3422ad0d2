"""Decides what the model meant by arguments or an answer that it wrote without the mask."""

from collections import defaultdict
from dataclasses import replace

from chat_templates.events import Conflict, Outcome
from chat_templates.formats.arguments.as_json import write_json
from chat_templates.formats.arguments.outline import Path, Piece, value_at
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts import reviews
from chat_templates.reply.conflicts.blame import Blame
from chat_templates.reply.conflicts.repair import OpenValue, Repair, RepairWriter
from chat_templates.reply.conflicts.same_meaning import equivalent_names, respellings, spellings, unfinished_time
from decoding.constraints.schema.lookup import Fault, lookup_for
from decoding.job import FinishReason

# With a Conflict or None, the model must write on: to finish the call that it will be shown, or to make itself clear.
Verdict = Repair | Conflict | None

# An escape such as \ud83c\udf31 may still be open this far from the end of an unfinished string.
_LONGEST_ESCAPE = 12


class _UndecidedError(Exception):
    """The model must write on."""


class _RefusedError(Exception):
    def __init__(self, conflict: Conflict) -> None:
        self.conflict = conflict


class Judge:
    """Writes the model's pieces again, one at a time, until one is refused or the mask can take over again.

    `_bracket`, `_scalar` and `_key` each handle one piece, and return whether to go on with the next.
    """

    def __init__(self, value: OpenValue, text: bytes, finish_reason: FinishReason | None) -> None:
        """With a finish reason, the model will write no more."""
        self._value = value
        self._lookup = lookup_for(value.schema)
        self._is_final = finish_reason is not None
        outline = value.syntax.outline(text, value.schema)
        if finish_reason == "stop" and not outline.ends_in_string:
            outline = value.syntax.outline(text + b"\n", value.schema)  # the line break ends a number
        outline.add_missing_closers(has_ended=finish_reason == "stop")
        self._outline = outline
        self._blame = Blame(value, outline)
        pieces = self._pieces = outline.pieces
        # A number that ends where the span starts is in question too, and so is the key of a value that is.
        index = next((i for i, p in enumerate(pieces) if p.stop >= value.span[0] or not p.is_complete), len(pieces))
        self._next_index = index = index - (index > 0 and pieces[index - 1].kind == "key")
        self._written_keys: defaultdict[Path, list[str]] = defaultdict(list)  # by object
        for key in (piece for piece in pieces[:index] if piece.kind == "key"):
            self._written_keys[key.path[:-1]].append(key.value)
        self._writer = RepairWriter(value, outline.text, pieces[index - 1].stop if index else 0)
        self._repair = self._writer.repair

    def verdict(self) -> Verdict:
        """Raises ConflictError if the model means something invalid, and has finished saying it."""
        try:
            self._rewrite()
            if self._value.violation is None or self._repair.reviews:
                return self._repair
            conflict = self._blame.for_violation(self._value.violation)
        except _RefusedError as refusal:
            conflict = refusal.conflict
        except _UndecidedError:
            if not self._is_final:
                return None
            conflict = self._blame.for_unfinished_text()
        if self._is_final or self._outline.is_complete or self._outline.ends_in_junk:
            raise ConflictError(conflict, self._outline.value)
        return conflict

    def _rewrite(self) -> None:
        start, stop = self._value.span
        follows_value = False  # one that reaches past the span's start
        while self._next_index < len(self._pieces):
            piece = self._pieces[self._next_index]
            self._next_index += 1
            if piece.kind == "junk":
                if self._skip_stray_quote(piece):
                    return
                raise self._refusal(piece)
            is_past_span = follows_value and piece.start >= stop
            # The repair ends with the separator, or the model could go on with a number.
            if is_past_span and piece.kind != "close" and self._writer.write_separator_before(piece):
                return
            goes_on = {"key": self._key, "scalar": self._scalar}.get(piece.kind, self._bracket)(piece)
            if not goes_on or (is_past_span and piece.kind == "close" and piece.path):
                return
            follows_value = piece.kind in ("scalar", "close") and piece.stop > start
        if not self._outline.is_complete:
            raise _UndecidedError
        self._repair.is_whole = True

    def _bracket(self, piece: Piece) -> bool:
        if self._writer.write(piece):
            return True
        if piece.kind == "close" and isinstance(piece.value, dict):
            review = reviews.missing_key(self._value.tool_name, piece.path, len(self._written_keys[piece.path]))
            if self._leave_key_to_mask(piece.path, review):
                return False
        raise self._refusal(piece)

    def _scalar(self, piece: Piece) -> bool:
        if not piece.is_complete:
            if not self._is_final and self._ends_between_characters(piece) and self._writer.write(piece):
                return False
            if self._write_constant(piece):
                return False
            raise _UndecidedError
        if valid := self._valid_spelling(piece):
            return self._writer.write(valid)
        others = list(filter(None, map(self._valid_spelling, respellings(piece, self._lookup))))
        if len(others) == 1:
            if self._value.syntax.spell(others[0]) != self._value.syntax.spell(piece):  # raw text has no quotes to add
                self._list_conflict(piece, "respelled")
            return self._writer.write(others[0])
        if self._write_constant(piece) or self._leave_end_to_mask(piece) or self._leave_container_to_mask(piece):
            return False
        raise self._refusal(piece)

    def _demanded_constant(self, path: Path) -> str | None:
        constants = self._lookup.arguments(path, "const") if self._value.is_demanded else []
        return constants[0] if len(constants) == 1 and isinstance(constants[0], str) else None

    def _skip_stray_quote(self, junk: Piece) -> bool:
        """A model that copies a `const` with quotes in it can lose count of them. That value is whole all the same."""
        last = self._pieces[max(self._next_index - 2, 0)]
        if not (
            junk.value.startswith('"')
            and isinstance(last.value, str)
            and last.value == self._demanded_constant(last.path)
        ):
            return False
        return self._writer.write(Piece("close", junk.path, 0, 0, {})) or self._leave_key_to_mask(junk.path, None)

    def _write_constant(self, piece: Piece) -> bool:
        """Where the client demands a value and fixes its text, the model has no say. But a message's own words do."""
        if (constant := self._demanded_constant(piece.path)) is None or not isinstance(piece.value, str):
            return False
        text = piece.value if piece.is_complete else piece.value[:-_LONGEST_ESCAPE]
        if self._value.given.has(text, piece.is_complete):
            return False
        if not piece.is_complete and constant.startswith(text):
            return False
        if is_written := self._writer.write(
            replace(piece, value=constant, literal=write_json(constant), is_complete=True)
        ):
            self._list_conflict(piece, "completed")
        return is_written

    def _leave_end_to_mask(self, piece: Piece) -> bool:
        """For a time without its zone, and for a text of the model's own making that is too short."""
        opening, fault = unfinished_time(piece, self._lookup), self._lookup.fault(piece.path, piece.value)
        if fault and fault.keyword == "minLength" and piece.value and not self._value.given.has(piece.value):
            opening = replace(piece, is_complete=False)
        if opening is None or not self._writer.write(opening):
            return False
        self._list_conflict(piece, "completed")
        self._repair.is_steered = True
        return True

    def _leave_container_to_mask(self, piece: Piece) -> bool:
        """For a bare value where an array or an object must hold it. An answer would be streamed before its review."""
        fault = self._lookup.fault(piece.path, piece.value)
        is_bare = fault is not None and fault.keyword == "type" and type(piece.value) in (str, int, float)
        if self._value.tool_name is None or not is_bare:
            return False
        if not any(self._writer.write(replace(piece, kind="open", value=kind())) for kind in (list, dict)):
            return False
        conflict = self._blame.conflict(piece, fault, "failed")
        self._repair.reviews.append(reviews.wrapped_value(conflict, piece.path, self._outline.value))
        self._repair.is_steered = True
        return True

    def _ends_between_characters(self, piece: Piece) -> bool:
        """Whether this is an open string that ends in no half of an escape, a closing tag or a character."""
        tail = self._outline.text[max(piece.start, piece.stop - _LONGEST_ESCAPE) : piece.stop]
        is_open_string = piece.literal.startswith('"') and piece.value != ""
        return is_open_string and not (b"\\" in tail or b"<" in tail or piece.value.endswith("\ufffd"))

    def _key(self, key: Piece) -> bool:
        parent, name = key.path[:-1], key.value
        written = self._written_keys[parent]
        key = replace(key, is_first=not written)
        valid = None if name in written else self._valid_spelling(key)
        if valid and not self._is_optional_null(key):
            written.append(name)
            return self._writer.write(valid)
        shapes = self._lookup.arguments(parent, "properties")
        declared = [other for names in shapes for other in names]
        if not valid and self._respell_key(key, [other for other in declared if other not in written]):
            return False
        # Only the order of `strict` keys is in the way, so the mask will come back to this one.
        is_early = not valid and name not in written and len(shapes) == 1 and self._is_required(key)
        if is_early and self._leave_key_to_mask(parent, None):
            return False
        return self._refused_key(key, declared)

    def _respell_key(self, key: Piece, names: list[str]) -> bool:
        others = [replace(key, value=name, literal=write_json(name)) for name in equivalent_names(key.value, names)]
        if len(others := list(filter(self._writer.takes, others))) != 1:
            return False
        fault = Fault("properties", f"the key is spelled {others[0].literal}")
        conflict = replace(self._blame.conflict(key, fault, "respelled"), delivered=others[0].value)
        self._repair.reviews.append(lambda _: conflict)
        return self._writer.write(others[0])

    def _refused_key(self, key: Piece, declared: list[str]) -> bool:
        """The member is left out if that loses nothing of a call. Otherwise its value may go under a real key."""
        parent, last_index = key.path[:-1], self._last_index_of_value()
        written, value = self._written_keys[parent], self._pieces[last_index]
        conflict = self._blame.for_key(value, declared, written)
        is_equal = key.value in written and value_at(self._outline.value, key.path) == value.value
        # Among many flags, a small model loses track of those it has set. Another text or number could be a lost item.
        is_repeat = is_equal or (key.value in written and isinstance(value.value, bool))
        is_extra_in_answer = conflict.tool is None and self._writer.takes(Piece("close", parent, 0, 0, {}))
        if value.value is None or is_repeat or is_extra_in_answer:
            self._repair.reviews.append(lambda _: None if is_equal else replace(conflict, outcome="dropped"))
            if is_repeat and self._leave_key_to_mask(parent, None):  # without the mask, it would go round in circles
                return False
            self._next_index = last_index + 1
            return True
        review = reviews.refused_key(conflict, key.path, len(written))
        if key.value not in written and self._leave_key_to_mask(parent, review):
            return False
        raise _RefusedError(conflict)

    def _is_required(self, key: Piece) -> bool:
        return any(key.value in names for names in self._lookup.arguments(key.path[:-1], "required"))

    def _is_optional_null(self, key: Piece) -> bool:
        """A model that writes null for a key which takes none, and need not be there, means to leave it out."""
        if self._next_index == len(self._pieces):
            raise _UndecidedError
        value = self._pieces[self._next_index]
        if not value.is_complete and not value.literal.startswith('"'):
            raise _UndecidedError
        return value.value is None and not self._is_required(key) and self._lookup.fault(key.path, None) is not None

    def _last_index_of_value(self) -> int:
        """Of the value that the next piece begins."""
        for index in range(self._next_index, len(self._pieces)):
            piece = self._pieces[index]
            if piece.kind == "junk":
                raise self._refusal(piece)
            if piece.path == self._pieces[self._next_index].path and piece.kind != "open" and piece.is_complete:
                return index
        raise _UndecidedError

    def _leave_key_to_mask(self, parent: Path, review: reviews.Review | None) -> bool:
        """False if the object takes no further key."""
        key = Piece("key", (*parent, ""), 0, 0, "", is_first=not self._written_keys[parent])
        if not self._writer.write_separator_before(key):
            return False
        self._repair.reviews += [review] if review else []
        self._repair.is_steered = True
        return True

    def _valid_spelling(self, piece: Piece) -> Piece | None:
        if piece.kind == "scalar" and self._lookup.fault(piece.path, piece.value):
            return None
        return next(filter(self._writer.takes, spellings(piece)), None)

    def _list_conflict(self, piece: Piece, outcome: Outcome) -> None:
        conflict = self._blame.conflict(piece, self._lookup.fault(piece.path, piece.value), outcome)
        self._repair.reviews.append(reviews.with_delivered_value(conflict, piece.path))

    def _refusal(self, piece: Piece) -> _RefusedError:
        return _RefusedError(self._blame.for_piece(piece))
