"""Decides what the model meant by arguments that it wrote without the mask."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from chat_templates.events import Conflict, Outcome
from chat_templates.formats.arguments.as_json import write_json
from chat_templates.formats.arguments.outline import Path, Piece
from chat_templates.formats.arguments.syntax import Syntax
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts import steering
from chat_templates.reply.conflicts.same_meaning import namesakes, respellings, spellings, unfinished_time
from decoding.constraints.schema import Schema, Violation
from decoding.constraints.schema.errors import pointer
from decoding.constraints.schema.lookup import Fault, SchemaLookup

# An escape such as \ud83c\udf31 may still be open this far from the end of an unfinished string.
_LONGEST_ESCAPE = 12


@dataclass
class Repair:
    """The text that says what the model meant, up to where it goes on under the mask."""

    text: bytes
    reviews: list[steering.Review] = field(default_factory=list)
    is_steered: bool = False  # the mask may lead the model through the next key, or to the end of the open string
    is_whole: bool = False


@dataclass(frozen=True)
class Place:
    """The arguments or the answer in question."""

    tool_name: str | None
    schema: Schema
    syntax: Syntax
    span: tuple[int, int]  # of the overruled token, or of the value that failed its check
    violation: Violation | None  # in the second case
    # Whether the grammar takes this text for the value's start or, with True, for the end of the reply.
    accepts: Callable[[bytes, bool], bool]


class _UndecidedError(Exception):
    """The model must write on."""


class Judge:
    """Writes the model's pieces again in the mask's spelling, one at a time, until one is refused or all is well."""

    def __init__(self, place: Place, text: bytes, is_final: bool) -> None:
        """`is_final` says that the model will write no more."""
        self._place = place
        self._lookup = SchemaLookup(place.schema)
        self._outline = place.syntax.outline(text)
        self._is_final = is_final
        pieces, start = self._outline.pieces, place.span[0]
        self._pieces = list(pieces)  # less the members that are left out
        # A number that ends at the span is in question too, and so is the key of a value that is.
        self._index = next((i for i, p in enumerate(pieces) if p.stop >= start or not p.is_complete), len(pieces))
        if self._index and pieces[self._index - 1].kind == "key":
            self._index -= 1
        self._repair = Repair(text[: pieces[self._index - 1].stop] if self._index else b"")

    def verdict(self) -> Repair | None:
        """None if the model must write on. Raises ConflictError if it means something invalid."""
        try:
            self._replay()
        except _UndecidedError:
            if not self._is_final:
                return None
            raise self._conflict_at(self._outline.pieces[-1:]) from None
        if (violation := self._place.violation) is None or self._repair.reviews:
            return self._repair
        if not (self._is_final or self._outline.is_complete):
            return None
        wanted = steering.value_at(self._outline.value, violation.path)
        piece = Piece("scalar", violation.path, 0, 0, None if wanted is steering.MISSING else wanted)
        raise ConflictError(self._conflict(piece, Fault(violation.keyword, violation.message)), self._outline.value)

    def _replay(self) -> None:
        pieces, (start, stop) = self._pieces, self._place.span
        has_value = False  # a value that reaches past the span's start has been written
        while self._index < len(pieces):
            piece = pieces[self._index]
            self._index += 1
            if piece.kind == "junk":
                raise self._conflict_at([piece])
            is_past = has_value and piece.start >= stop
            # The separator goes with the value, or the model could go on with a number.
            if is_past and piece.kind != "close" and self._write(self._place.syntax.spell(piece)[0]):
                return
            if piece.kind == "key":
                goes_on = self._key(piece)
            elif piece.kind == "scalar":
                goes_on = self._scalar(piece)
            else:
                goes_on = self._bracket(piece)
            if not goes_on or (is_past and piece.kind == "close" and piece.path):
                return
            has_value = piece.kind in ("scalar", "close") and piece.stop > start
        if not self._outline.is_complete:
            raise _UndecidedError
        self._repair.is_whole = True

    def _bracket(self, piece: Piece) -> bool:
        if self._write_piece(piece):
            return True
        if piece.kind == "open" or isinstance(piece.value, list):
            raise self._conflict_at([piece])
        num_keys = len(self._written_keys(piece.path))
        key = Piece("key", (*piece.path, ""), 0, 0, "", is_first=not num_keys)
        return self._steer(key, steering.missing_key(self._place.tool_name, piece.path, num_keys))

    def _scalar(self, piece: Piece) -> bool:
        if not piece.is_complete:
            tail = self._outline.text[max(piece.start, piece.stop - _LONGEST_ESCAPE) : piece.stop]
            is_open_string = piece.literal.startswith('"') and piece.value and not piece.value.endswith("\ufffd")
            if is_open_string and not (b"\\" in tail or b"<" in tail) and self._write_piece(piece):
                return False
            raise _UndecidedError
        if valid := self._valid_spelling(piece):
            return self._write_piece(valid)
        others = list(filter(None, map(self._valid_spelling, respellings(piece, self._lookup))))
        if len(others) == 1:
            if self._place.syntax.spell(others[0]) != self._place.syntax.spell(piece):  # raw text has no quotes to add
                self._list(piece, "respelled")
            return self._write_piece(others[0])
        if (opening := unfinished_time(piece, self._lookup)) and self._write_piece(opening):
            self._list(piece, "completed")
            self._repair.is_steered = True
            return False
        raise self._conflict_at([piece])

    def _key(self, key: Piece) -> bool:
        parent, name = key.path[:-1], key.value
        written = self._written_keys(parent)
        key = replace(key, is_first=not written)
        valid = None if name in written else self._valid_spelling(key)
        if valid and not self._is_optional_null(key):
            return self._write_piece(valid)
        declared = [other for names in self._lookup.arguments(parent, "properties") for other in names]
        others = [replace(key, value=other, literal=write_json(other)) for other in namesakes(name, declared)]
        others = [other for other in others if other.value not in written and self._takes(other)]
        if not valid and len(others) == 1:
            fault = Fault("properties", f"the key is spelled {others[0].literal}")
            conflict = replace(self._conflict(key, fault, "respelled"), delivered=others[0].value)
            self._repair.reviews.append(lambda _: conflict)
            return not self._write_piece(others[0])
        last_index, value = self._whole_value()
        conflict = self._conflict(value, self._key_fault(value, declared, written))
        is_repeat = name in written and steering.value_at(self._outline.value, key.path) == value.value
        can_close = self._takes(Piece("close", parent, 0, 0, {}))
        if value.value is None or is_repeat or (conflict.tool is None and can_close):
            self._repair.reviews.append(lambda _: None if is_repeat else replace(conflict, outcome="dropped"))
            self._index -= 1
            del self._pieces[self._index : last_index + 1]
            return True
        if name in written or not self._accepts(self._place.syntax.spell(key)[0]):
            raise self._error(conflict)
        return self._steer(key, steering.refused_key(conflict, key.path, len(written)))

    def _is_optional_null(self, key: Piece) -> bool:
        """A model that writes null for a key which takes none, and need not be there, means to leave it out."""
        if self._index == len(self._pieces):
            raise _UndecidedError
        value = self._pieces[self._index]
        if not value.is_complete and not value.literal.startswith('"'):
            raise _UndecidedError
        is_required = any(key.value in names for names in self._lookup.arguments(key.path[:-1], "required"))
        return value.value is None and not is_required and self._lookup.fault(key.path, None) is not None

    def _whole_value(self) -> tuple[int, Piece]:
        """The last piece of the current key's value."""
        pieces = self._pieces
        for index in range(self._index, len(pieces)):
            if pieces[index].kind == "junk":
                raise self._conflict_at([pieces[index]])
            if pieces[index].path == pieces[self._index].path and pieces[index].kind != "open":
                if pieces[index].is_complete:
                    return index, pieces[index]
                break
        raise _UndecidedError

    def _key_fault(self, value: Piece, declared: list[str], written: list[str]) -> Fault:
        name = value.path[-1]
        if name in written:
            return Fault("duplicate key", f"the key {name!r} comes twice")
        if name in declared:
            return self._lookup.fault(value.path, value.value) or Fault("properties", f"{name!r} cannot stand here")
        known = f" (the keys are {write_json(list(dict.fromkeys(declared)))[:300]})" if declared else ""
        return Fault("additionalProperties", f"the key {name!r} is not allowed{known}")

    def _steer(self, key: Piece, review: steering.Review) -> bool:
        """Leave the next key to the mask."""
        if not self._write(self._place.syntax.spell(key)[0]):
            raise self._conflict_at([])
        self._repair.reviews.append(review)
        self._repair.is_steered = True
        return False

    def _written_keys(self, path: Path) -> list[str]:
        """Those of this object, before the current piece."""
        return [p.value for p in self._pieces[: self._index - 1] if p.kind == "key" and p.path[:-1] == path]

    def _valid_spelling(self, piece: Piece) -> Piece | None:
        if piece.kind == "scalar" and self._lookup.fault(piece.path, piece.value):
            return None
        return next(filter(self._takes, spellings(piece)), None)

    def _takes(self, piece: Piece) -> bool:
        text = self._spelled(piece)
        if not (piece.is_complete and text[-1:].isdigit()):
            return self._accepts(text)
        # The grammar must also let the number end.
        return any(self._accepts(text + end) for end in ",}])") if piece.path else self._accepts(text, is_end=True)

    def _spelled(self, piece: Piece) -> str:
        """With its separator: the one that is already there, as it may have been sent, or else the usual one."""
        separator, text = self._place.syntax.spell(piece)
        written = self._repair.text
        if len(written) <= piece.start <= self._place.span[0] and self._outline.text.startswith(written):
            own = self._outline.text[len(written) : piece.start].decode(errors="replace")
            separator = own if own.strip() == separator.strip() else separator
        return separator + text

    def _accepts(self, text: str, is_end: bool = False) -> bool:
        return self._place.accepts(self._repair.text + text.encode(), is_end)

    def _write_piece(self, piece: Piece) -> bool:
        text = self._spelled(piece)
        if is_accepted := self._accepts(text):
            self._repair.text += text.encode()
        return is_accepted

    def _write(self, separator: str) -> bool:
        if is_accepted := self._accepts(separator):
            self._repair.text += separator.rstrip(" ").encode()  # the space belongs to the next token
        return is_accepted

    def _list(self, piece: Piece, outcome: Outcome) -> None:
        conflict = self._conflict(piece, self._lookup.fault(piece.path, piece.value) or _NO_FIT, outcome)
        self._repair.reviews.append(steering.with_delivered_value(conflict, piece.path))

    def _conflict_at(self, pieces: list[Piece]) -> Exception:
        """Blames the piece's own value, or else the nearest container around it."""
        piece = pieces[0] if pieces else Piece("junk", (), 0, 0, self._outline.text.decode(errors="replace"))
        if piece.kind == "junk":
            return self._error(self._conflict(piece, Fault("json", f"{piece.value[:60]!r} is not valid here")))
        for depth in range(len(piece.path), -1, -1):
            path = piece.path[:depth]
            value: Any = piece.value if depth == len(piece.path) else steering.value_at(self._outline.value, path)
            if piece.kind != "key" and value is not steering.MISSING and (fault := self._lookup.fault(path, value)):
                return self._error(self._conflict(replace(piece, path=path, value=value), fault))
        violation = self._place.schema.check(write_json(self._outline.value).encode())
        is_cause = violation is not None and self._outline.is_complete
        return self._error(
            self._conflict(piece, Fault(violation.keyword, violation.message) if violation and is_cause else _NO_FIT)
        )

    def _conflict(self, piece: Piece, fault: Fault, outcome: Outcome = "failed") -> Conflict:
        return Conflict(self._place.tool_name, pointer("", *piece.path), *fault, piece.value, outcome)

    def _error(self, conflict: Conflict) -> Exception:
        """The model is shown its whole call, so it first finishes that."""
        is_junk = any(piece.kind == "junk" for piece in self._outline.pieces[-1:])
        if self._is_final or self._outline.is_complete or is_junk:
            return ConflictError(conflict, self._outline.value)
        return _UndecidedError()


_NO_FIT = Fault("schema", "the value does not fit here")
