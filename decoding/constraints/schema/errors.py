"""What the compiler and the check tell their callers."""

from dataclasses import dataclass
from typing import Literal


class SchemaError(Exception):
    """A schema has no plain meaning, or is past a limit. `path` and `keyword` are empty if no one place is at fault."""

    def __init__(self, message: str, path: str = "", keyword: str = "") -> None:
        super().__init__(f"{message}, at #{path}" if path else message)
        self.path = path
        self.keyword = keyword


class SchemaLimitError(SchemaError):
    """A schema is too large or too costly, however it is read."""


@dataclass(frozen=True)
class Reread:
    """A keyword, of the subschema at `path`, that is not valid JSON Schema and was read as it was plainly meant."""

    path: str
    keyword: str
    message: str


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
