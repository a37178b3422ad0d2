"""What is known of one HTTP request as it goes through the server."""

import secrets
from dataclasses import dataclass, field

from starlette.requests import Request


@dataclass
class Visit:
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(12)}")
    scope: str = ""  # of its API key
    status: int = 499  # until a reply begins: the client went away
    # For the log, so no prompts, arguments or keys: counts, finish reasons and error codes.
    facts: dict[str, int | str] = field(default_factory=dict)


def visit_of(request: Request) -> Visit:
    return request.scope["visit"]
