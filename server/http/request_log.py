"""One request's log line, filled in as the request is served. It holds no prompts, values or keys."""

import json
import re
import secrets
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.requests import Request

from server.http.errors import ApiError

_MAX_TEXT_LENGTH = 200
# Messages repeat a client's text, or a library's words about it, only within quotes or after a colon.
_BEFORE_QUOTED_TEXT = re.compile(r"""(?:[^'"`:\n]|(?<=\w)'(?=\w))*""")


@dataclass
class RequestLog:
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(12)}")
    started: float = field(default_factory=time.perf_counter)
    cache_scope: str = ""  # names its API key, without revealing it
    status: int = 499  # until a reply begins: the client went away
    facts: dict[str, int | str] = field(default_factory=dict)  # counts and finish reasons, never a client's text
    error: ApiError | None = None

    def note_error(self, error: ApiError) -> None:
        self.error = error
        self.facts["error"] = error.code or error.status

    def line(self, method: str, path: str) -> str:
        milliseconds = (time.perf_counter() - self.started) * 1000
        words = [self.id, method, _escaped(path), str(self.status), f"{milliseconds:.0f}ms"]
        words += [f"{name}={value}" for name, value in self.facts.items()]
        if self.error is not None:
            if self.error.param:
                words.append(f"param={_escaped(self.error.param)}")
            words.append(f"cause={json.dumps(_cause(self.error))}")
        return " ".join(words)


def request_log_of(request: Request) -> RequestLog:
    return request.scope["request_log"]


def _escaped(text: str) -> str:
    """One word of ASCII, so that a client's text can forge neither a line nor a field."""
    return quote(text[:_MAX_TEXT_LENGTH], safe="/[]:", errors="replace")[:_MAX_TEXT_LENGTH]


def _cause(error: ApiError) -> str:
    """The message, up to where it may start to quote the request."""
    message = (error.log_message or error.message)[:_MAX_TEXT_LENGTH]
    if error.param:
        message = message.replace(f"'{error.param}'", _escaped(error.param), 1)
    return _BEFORE_QUOTED_TEXT.findall(message)[0].strip()
