"""Errors for clients, before any protocol has shaped their bodies, and for whoever starts the server."""

from dataclasses import dataclass


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None


class StartError(Exception):
    """The command cannot start. The message is one line, with the cause and what to change."""
