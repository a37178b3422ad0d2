"""What the compiler and the check tell their callers."""

from dataclasses import dataclass
from typing import Literal


class SchemaError(Exception):
    """A schema is malformed, has a `$ref` that leads nowhere, or is past a limit."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(f"{message}, at #{path}" if path else message)
        self.path = path


@dataclass(frozen=True)
class Note:
    """A keyword that is left to the check, or a property that no value satisfies."""

    path: str
    keyword: str
    kind: Literal["checked", "unsatisfiable"] = "checked"


@dataclass(frozen=True)
class Violation:
    """Why a value failed. `span` is the byte range of the smallest part whose change could mend it."""

    path: tuple[str | int, ...]
    keyword: str
    message: str
    span: tuple[int, int]


def pointer(parent: str, *steps: str | int) -> str:
    """Extend a JSON pointer."""
    for step in steps:
        parent += "/" + str(step).replace("~", "~0").replace("/", "~1")
    return parent
