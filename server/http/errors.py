"""An error with its HTTP status, before any protocol has shaped its body."""

from dataclasses import dataclass


@dataclass
class ApiError(Exception):
    status: int
    message: str  # any text from the client goes within quotes or after a colon, where the log cuts it off
    param: str | None = None
    code: str | None = None
    log_message: str | None = None  # for when that cut would lose the cause
