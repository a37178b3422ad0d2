"""The fields of one request's log line, filled in as the request is served."""

import secrets
from dataclasses import dataclass, field

from starlette.requests import Request


@dataclass
class RequestLog:
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(12)}")
    cache_scope: str = ""  # names its API key, without revealing it
    status: int = 499  # until a reply begins: the client went away
    # For the log, so no prompts, arguments or keys: counts, finish reasons and error codes.
    facts: dict[str, int | str] = field(default_factory=dict)


def request_log_of(request: Request) -> RequestLog:
    return request.scope["request_log"]
