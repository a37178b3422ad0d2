"""Turns whatever a request raises into an error for its client."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from chat_templates.request import RequestError
from decoding.constraints.constraint import GrammarError, WorkersBusyError
from decoding.sampling import SamplingError
from server.errors import (
    BodyTooLargeError,
    EngineDiedError,
    LimitError,
    ReplyTimeoutError,
    ShutdownError,
    UnknownModelError,
)
from server.http.errors import ApiError

logger = logging.getLogger(__name__)

# A protocol's names for a RequestError's subjects, where they differ. "schema" is one tool's, with {} for its index.
Params = Mapping[str, str]


@contextmanager
def api_errors(params: Params) -> Iterator[None]:
    """For work whose errors blame a field that the protocol has its own name for."""
    try:
        yield
    except Exception as error:
        raise as_api_error(error, params) from error


def as_api_error(error: Exception, params: Params | None = None) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            subject = error.subject if error.index is None else "schema"
            param = (params or {}).get(subject, error.subject).format(error.index)
            return ApiError(400, str(error), param, error.code)
        case LimitError():
            return ApiError(400, str(error), error.param)
        case UnknownModelError():
            return ApiError(404, str(error), "model", "model_not_found")
        case ReplyTimeoutError():
            return ApiError(408, str(error), code=error.code)
        case ShutdownError():
            return ApiError(503, str(error), code=error.code)
        case BodyTooLargeError():
            return ApiError(413, str(error))
        case WorkersBusyError():
            return ApiError(429, str(error), code="constraint_workers_busy")
        case GrammarError():  # not a 5xx: clients would retry what fails the same way each time
            return ApiError(400, f"The constraint cannot be enforced: {error}")
        case EngineDiedError():
            return ApiError(500, "The engine has died. The server's log has the details.")
        case SamplingError():
            return ApiError(500, f"Generation failed: {error}.")
    logger.error("A request failed", exc_info=error)
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
        return ApiError(503, "The server ran out of memory for this request.", code="server_is_overloaded")
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
