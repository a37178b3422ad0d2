"""What the parser and the prompt need of a way to write arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from chat_templates.formats.arguments.outline import Outline, Piece
from decoding.constraints.schema import Schema, Violation
from decoding.constraints.schema.notation import Notation


class Reader(Protocol):
    """Reads one call's arguments as the mask lets them through. Spans count bytes from their start."""

    def read(self, text: bytearray) -> int | Violation | None:
        """Takes all the text so far, each time. Returns the arguments' length once they are complete."""

    def finish(self, text: bytes) -> bytes | Violation:
        """The complete arguments as JSON, checked."""


class Syntax(NamedTuple):
    notation: Notation
    reader: Callable[[Schema], Reader]
    write: Callable[[dict[str, Any]], str]
    # For conflicts: reads what the model wrote without a mask, and writes a piece of it as the mask would have it.
    outline: Callable[[bytes, Schema], Outline]
    spell: Callable[[Piece], tuple[str, str]]  # the separator before the piece, and the piece
    is_json: bool = False
