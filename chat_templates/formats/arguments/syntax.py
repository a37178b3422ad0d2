"""What the parser and the prompt need of a way to write arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from decoding.constraints.schema import Schema, Violation
from decoding.constraints.schema.notation import Notation


class Reader(Protocol):
    """Reads one call's arguments. Spans count bytes from their start."""

    def read(self, text: bytearray) -> int | Violation | None:
        """Takes all the text so far, each time. Returns the arguments' length once they are complete."""

    @property
    def is_sendable(self) -> bool:
        """Whether the text so far is JSON as it stands, with no key in it that may yet be taken back."""

    def finish(self, text: bytes) -> bytes | Violation:
        """The complete arguments as JSON, checked."""


class Syntax(NamedTuple):
    notation: Notation
    reader: Callable[[Schema], Reader]
    write: Callable[[dict[str, Any]], str]
