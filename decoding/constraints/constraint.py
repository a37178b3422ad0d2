"""What the engine needs of a grammar."""

from typing import Protocol


class GrammarError(Exception):
    """A grammar does not compile, or has run into one of its engine's limits."""


class GrammarLimitError(GrammarError):
    """A constraint takes too much time, memory or stack."""


class WorkersBusyError(GrammarError):
    """A costly constraint has waited too long for a worker process. Trying again may help."""


class Constraint(Protocol):
    """A position in a grammar. There is no way back: keep a `copy` instead, which takes microseconds."""

    def copy(self) -> "Constraint": ...

    def allows(self, token_id: int) -> bool: ...

    def mask(self) -> bytes:
        """One bit for each token id, lowest bit first, set where the token is allowed."""

    def consume(self, token_ids: list[int]) -> None: ...

    def jump_forward(self) -> list[int]:
        """Consume and return the tokens that must come next. Bytes that may merge with later text are left.

        A long run may come in pieces. The mask between two of them allows only the run's next token.
        """

    @property
    def is_finished(self) -> bool:
        """Whether only an end token can follow."""
