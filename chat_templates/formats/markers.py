"""The tags that open and close the parts of a turn, for both the grammar and the parser."""

from dataclasses import dataclass

from decoding.constraints.writer import GrammarWriter
from decoding.vocabulary import Vocabulary


@dataclass(frozen=True)
class Marker:
    """A control token where the vocabulary has one by this name, and plain text otherwise."""

    text: str
    token_id: int | None

    @classmethod
    def find(cls, text: str, vocabulary: Vocabulary) -> "Marker":
        return cls(text, vocabulary.control_ids.get(text))

    @property
    def spelling(self) -> bytes:
        """How the parser sees it. No ordinary token holds the byte 0xFF, so none can imitate a control token."""
        return self.text.encode() if self.token_id is None else b"\xff" + self.text.encode()

    def write(self, writer: GrammarWriter) -> str:
        return writer.literal(self.text) if self.token_id is None else writer.token(self.token_id)

    def write_after_text(self, writer: GrammarWriter) -> str:
        """Free text, maybe none, and then this marker."""
        if self.token_id is None:
            return writer.text_through([self.text], [self.text])
        return f"{writer.text_without([self.text])} {self.write(writer)}"


@dataclass(frozen=True)
class Thinking:
    """The reasoning block that a turn may begin with."""

    opener: Marker
    closer: Marker
    is_open: bool  # the prompt has already opened it

    @property
    def gap(self) -> str:
        """What templates write between the closer and the reply."""
        return "\n\n" if self.closer.text == "</think>" else ""
