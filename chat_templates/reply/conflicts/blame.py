"""Finds the path and the keyword to name, once the grammar has refused a piece of what the model wrote."""

import re
from dataclasses import replace

from chat_templates.events import Conflict, Outcome
from chat_templates.formats.arguments.as_json import write_json
from chat_templates.formats.arguments.outline import MISSING, Outline, Piece, value_at
from chat_templates.reply.conflicts.repair import OpenValue
from decoding.constraints.schema import Violation
from decoding.constraints.schema.errors import pointer
from decoding.constraints.schema.lookup import Fault, lookup_for

# What a string takes in if the model ends its call without the closing quote.
_CALL_ENDING = re.compile(r"(?<![\s\]})])[\s\]})]*+(?:</\w+>\s*)*+\Z")
_NO_FIT = Fault("schema", "the value does not fit here")


class Blame:
    def __init__(self, value: OpenValue, outline: Outline) -> None:
        self._value = value
        self._outline = outline
        self._lookup = lookup_for(value.schema)

    def conflict(self, piece: Piece, fault: Fault | None, outcome: Outcome = "failed") -> Conflict:
        return Conflict(self._value.tool_name, pointer("", *piece.path), *(fault or _NO_FIT), piece.value, outcome)

    def for_piece(self, piece: Piece) -> Conflict:
        """Blames the piece's own value, or else the nearest container around it."""
        if piece.kind == "junk":
            return self.conflict(piece, Fault("json", f"{piece.value[:60]!r} is not valid here"))
        for depth in range(len(piece.path), -1, -1) if piece.kind != "key" else ():
            path = piece.path[:depth]
            value = piece.value if path == piece.path else value_at(self._outline.value, path)
            if value is not MISSING and (fault := self._lookup.fault(path, value)):
                return self.conflict(replace(piece, path=path, value=value), fault)
        if not self._outline.is_complete:
            return self.conflict(piece, None)
        violation = self._value.schema.check(write_json(self._outline.value).encode())
        return self.conflict(piece, Fault(violation.keyword, violation.message) if violation else None)

    def for_unfinished_text(self) -> Conflict:
        """The model has stopped in the middle of a value, or after a key or a comma."""
        pieces, text = self._outline.pieces, self._outline.text.decode(errors="replace")
        last = pieces[-1] if pieces else Piece("junk", (), 0, 0, text)
        if self._outline.ends_in_string:
            string = replace(last, value=_CALL_ENDING.sub("", last.value))
            return self.conflict(string, Fault("json", "the string is not closed"))
        return self.conflict(last, Fault("json", "the text ends before the value does"))

    def for_violation(self, violation: Violation) -> Conflict:
        wanted = value_at(self._outline.value, violation.path)
        piece = Piece("scalar", violation.path, 0, 0, None if wanted is MISSING else wanted)
        return self.conflict(piece, Fault(violation.keyword, violation.message))

    def for_key(self, value: Piece, declared: list[str], written: list[str]) -> Conflict:
        """`value` is the last piece of the refused key's value."""
        name = value.path[-1]
        if name in written:
            fault = Fault("duplicate key", f"the key {name!r} comes twice")
        elif name in declared:
            fault = self._lookup.fault(value.path, value.value) or Fault("properties", f"{name!r} cannot stand here")
        else:
            known = f" (the keys are {write_json(list(dict.fromkeys(declared)))[:300]})" if declared else ""
            fault = Fault("additionalProperties", f"the key {name!r} is not allowed{known}")
        return self.conflict(value, fault)
