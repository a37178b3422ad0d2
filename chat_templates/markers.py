"""The tags that open and close the parts of a turn, for both the grammar and the parser."""

from dataclasses import dataclass

from decoding.constraints import lark
from decoding.constraints.lark import LarkBuilder
from decoding.vocabulary import Vocabulary

ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Marker:
    """A control token where the vocabulary has one by this name, and plain text otherwise."""

    text: str
    token_id: int | None

    @classmethod
    def find(cls, text: str, vocabulary: Vocabulary) -> "Marker":
        return cls(text, vocabulary.control_ids.get(text))

    @property
    def expression(self) -> str:
        return lark.literal(self.text) if self.token_id is None else lark.token(self.token_id)

    @property
    def spelling(self) -> bytes:
        """How the parser sees it. No ordinary token holds the byte 0xFF, so none can imitate a control token."""
        return self.text.encode() if self.token_id is None else b"\xff" + self.text.encode()

    def text_without(self, builder: LarkBuilder) -> str:
        """Free text, maybe none, that does not spell this marker."""
        return builder.terminal(f"/(?s:.+)/ & ~({ANY_TEXT} {lark.literal(self.text)} {ANY_TEXT})") + "?"

    def text_through(self, builder: LarkBuilder) -> str:
        """Free text, maybe none, and then this marker."""
        if self.token_id is None:
            return builder.rule(f"{ANY_TEXT} {self.expression}", "[lazy]")
        return f"{self.text_without(builder)} {self.expression}"


@dataclass(frozen=True)
class Thinking:
    """The reasoning block that a turn may begin with."""

    opener: Marker
    closer: Marker
    is_open: bool  # the prompt has already opened it
