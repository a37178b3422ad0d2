"""A constraint as plain data, which can be hashed, cached and sent to another process."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

MaskEngine = Literal["llguidance", "outlines"]


@dataclass(frozen=True, slots=True)
class ConstraintSpec:
    """Only writers make these, so a spec is either plainly cheap or has passed a trial in a worker process."""

    engine: MaskEngine
    source: bytes = field(compare=False, repr=False)  # Lark in UTF-8, or a serialised Outlines index
    digest: str
    is_costly: bool = False  # Lark that is not plainly cheap: each job compiles it anew, and shares no lexer

    @classmethod
    def of(cls, engine: MaskEngine, source: bytes, is_costly: bool = False) -> "ConstraintSpec":
        return cls(engine, source, hashlib.sha256(source).hexdigest(), is_costly)
