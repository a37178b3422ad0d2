"""The server's own errors. `server.http.error_mapping` gives them their statuses."""


class LimitError(Exception):
    """A request is past one of the limits in `server.config.limits`."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class BodyTooLargeError(Exception):
    """A request's body has too many bytes or values."""


class ReplyTimeoutError(Exception):
    """A reply took longer than the request timeout."""

    code = "timeout"


class ShutdownError(Exception):
    """A request was still open at the shutdown timeout."""

    code = "server_shutting_down"

    def __init__(self) -> None:
        super().__init__("The server is shutting down, and this request did not finish in time. Send it again.")


class EngineDiedError(Exception):
    """The engine's process has ended without being told to."""


class UnknownModelError(Exception):
    """A request names a model that is not served here."""


class StartError(Exception):
    """The command cannot start. The message is one line, with the cause and what to change."""
