"""An error with its HTTP status, before any protocol has shaped its body."""

from dataclasses import dataclass


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
