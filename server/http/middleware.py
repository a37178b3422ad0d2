"""The middleware around every route: authentication, load limits, error responses and the log line."""

import asyncio
import logging
from collections.abc import Callable, Collection

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.config.settings import ApiSettings
from server.errors import ShutdownError
from server.http.auth import authenticate
from server.http.error_mapping import as_api_error
from server.http.errors import ApiError
from server.http.open_requests import OpenRequests
from server.http.request_log import RequestLog

logger = logging.getLogger(__name__)

# All open requests' bodies together may take this many times --max-body-bytes.
_MAX_FULL_BODIES = 16
_POLLED_PATHS = ("/health", "/metrics")
_EXPOSED_HEADERS = ("x-request-id", "request-id", "retry-after", "x-should-retry")

# From a request's path and an error to the reply.
ErrorResponder = Callable[[str, Exception], Response]


def with_middleware(
    app: ASGIApp,
    settings: ApiSettings,
    error_response: ErrorResponder,
    keyless_paths: Collection[str],
    registry: CollectorRegistry | None = None,
    open_requests: OpenRequests | None = None,
) -> ASGIApp:
    """CORS goes outermost, as a browser's preflight request has no API key."""
    app = _RequestMiddleware(app, settings, error_response, keyless_paths, registry, open_requests or OpenRequests())
    if origins := settings.allowed_origins:
        return CORSMiddleware(app, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=_EXPOSED_HEADERS)
    return app


class _RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        settings: ApiSettings,
        error_response: ErrorResponder,
        keyless_paths: Collection[str],
        registry: CollectorRegistry | None,
        open_requests: OpenRequests,
    ) -> None:
        self._app = app
        self._settings = settings
        self._error_response = error_response
        self._keyless_paths = keyless_paths
        self._refusals = Counter(
            "tooljig_refusals", "Requests answered with an error status.", ["status", "code"], registry=registry
        )
        self._open = open_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_log = scope["request_log"] = RequestLog()
        path, has_started = scope["path"], False

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started, request_log.status = True, message["status"]
                headers, request_id = message.get("headers", ()), request_log.id.encode()
                if b"request-id" not in dict(headers):  # Ray's gateway keeps the replica's
                    message["headers"] = [*headers, (b"x-request-id", request_id), (b"request-id", request_id)]
            await send(message)

        async def refuse(error: Exception) -> None:
            request_log.note_error(api_error := as_api_error(error))
            if not has_started:
                await self._error_response(path, api_error)(scope, receive, send_with_id)

        try:
            if path != "/health":
                needs_key = path not in self._keyless_paths
                request_log.cache_scope = authenticate(Headers(scope=scope), self._settings, needs_key)
            await (self._admit if scope["method"] == "POST" else self._app)(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError as cancellation:
            if ShutdownError.code not in cancellation.args:
                raise
            await refuse(ShutdownError())
        except Exception as error:
            if has_started:
                raise
            await refuse(error)
        finally:
            self._record(scope["method"], path, request_log)

    def _record(self, method: str, path: str, request_log: RequestLog) -> None:
        if request_log.error is not None and request_log.status >= 400:
            self._refusals.labels(request_log.status, request_log.error.code or "").inc()
        level = logging.DEBUG if path in _POLLED_PATHS and request_log.status in (200, 503) else logging.INFO
        if logger.isEnabledFor(level):
            logger.log(level, request_log.line(method, path))

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits, num_bytes, is_read = self._settings.limits, 0, False
        deadline = asyncio.get_running_loop().time() + limits.client_timeout

        async def receive_within_limits() -> Message:
            nonlocal num_bytes, is_read
            if is_read:
                return await receive()
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise ApiError(408, "The request's body took too long to arrive (--client-timeout).") from None
            is_read, size = not message.get("more_body"), len(message.get("body", b""))
            num_bytes += size
            num_open_bytes = self._open.body_bytes.add(size)
            limits.check_size(num_bytes)
            if size and num_open_bytes > _MAX_FULL_BODIES * limits.max_body_bytes:
                raise _overloaded("too many large requests open (--max-body-bytes)")
            return message

        try:
            if self._open.count.add(1) > limits.max_open_requests:
                raise _overloaded("too many open requests (--max-open-requests)")
            await self._app(scope, receive_within_limits, send)
        finally:
            self._open.count.add(-1)
            self._open.body_bytes.add(-num_bytes)


def _overloaded(cause: str) -> ApiError:
    return ApiError(503, f"The server has {cause}. Try again soon.", code="server_is_overloaded")
