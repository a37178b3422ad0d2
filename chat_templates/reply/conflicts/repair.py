"""What the model meant, written again in a spelling that the mask accepts."""

from collections.abc import Callable
from dataclasses import dataclass, field

from chat_templates.formats.arguments.outline import Piece
from chat_templates.formats.arguments.syntax import Syntax
from chat_templates.reply.conflicts.given_texts import GivenTexts
from chat_templates.reply.conflicts.reviews import Review
from decoding.constraints.schema import Schema, Violation

# Whether the grammar takes this text. With True, the reply must also be able to end there.
Accepts = Callable[[bytes, bool], bool]


@dataclass
class Repair:
    """Replaces the open call or answer. From its end, the model goes on under the mask."""

    text: bytes
    reviews: list[Review] = field(default_factory=list)
    is_steered: bool = False  # the mask may lead the model through the next key, or to the end of the open string
    is_whole: bool = False  # it reaches the end of the arguments or the answer


@dataclass(frozen=True)
class OpenValue:
    """The arguments or the answer in question. Offsets and `accepts` begin at its first byte."""

    tool_name: str | None
    schema: Schema
    syntax: Syntax
    span: tuple[int, int]  # of the overruled token, or of the value that failed its check
    violation: Violation | None  # in the second case
    accepts: Accepts
    given: GivenTexts
    is_demanded: bool  # the client takes no text in its place


class RepairWriter:
    """Appends to a repair only what the grammar takes."""

    def __init__(self, value: OpenValue, own_text: bytes, num_kept_bytes: int) -> None:
        self._value = value
        self._own_text = own_text
        self.repair = Repair(own_text[:num_kept_bytes])

    def takes(self, piece: Piece) -> bool:
        text = self._spelled(piece)
        if not (piece.is_complete and (text[-1:].isdigit() or text.endswith("."))):
            return self._accepts(text)
        # The grammar must also let the number end.
        return any(self._accepts(text + end) for end in ",}])") if piece.path else self._accepts(text, is_end=True)

    def write(self, piece: Piece) -> bool:
        text = self._spelled(piece)
        if is_accepted := self._accepts(text):
            self.repair.text += text.encode()
        return is_accepted

    def write_separator_before(self, piece: Piece) -> bool:
        separator, _ = self._value.syntax.spell(piece)
        if is_accepted := self._accepts(separator):
            self.repair.text += separator.rstrip(" ").encode()  # the space belongs to the next token
        return is_accepted

    def _spelled(self, piece: Piece) -> str:
        """With its separator: the one that is already there, as it may have been sent, or else the usual one."""
        separator, text = self._value.syntax.spell(piece)
        written = self.repair.text
        if len(written) <= piece.start <= self._value.span[0] and self._own_text.startswith(written):
            own = self._own_text[len(written) : piece.start].decode(errors="replace")
            separator = own if own.strip() == separator.strip() else separator
        return separator + text

    def _accepts(self, text: str, is_end: bool = False) -> bool:
        return self._value.accepts(self.repair.text + text.encode(), is_end)
