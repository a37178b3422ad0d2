"""The middleware around every route: authentication, load limits, error responses and the log line."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection

from sse_starlette.sse import SendTimeoutError
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.config.settings import ApiSettings
from server.http.auth import authenticate
from server.http.errors import ApiError
from server.http.request_log import RequestLog

logger = logging.getLogger(__name__)

# All open requests' bodies together may take this many times --max-body-bytes.
_MAX_FULL_BODIES = 16


# From a request's path and an error to the reply.
ErrorResponder = Callable[[str, Exception], Response]


def with_middleware(
    app: ASGIApp, settings: ApiSettings, error_response: ErrorResponder, keyless_paths: Collection[str]
) -> ASGIApp:
    """CORS goes outermost, as a browser's preflight request has no API key."""
    app = _RequestMiddleware(app, settings, error_response, keyless_paths)
    if origins := settings.allowed_origins:
        return CORSMiddleware(app, origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["x-request-id"])
    return app


class _RequestMiddleware:
    def __init__(
        self, app: ASGIApp, settings: ApiSettings, error_response: ErrorResponder, keyless_paths: Collection[str]
    ) -> None:
        self._error_response = error_response
        self._keyless_paths = keyless_paths
        self._app = app
        self._settings = settings
        self._num_open = 0
        self._num_body_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_log = scope["request_log"] = RequestLog()
        started, has_started = time.perf_counter(), False

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started, request_log.status = True, message["status"]
                MutableHeaders(scope=message).setdefault("x-request-id", request_log.id)
            await send(message)

        try:
            if scope["path"] != "/health":
                request_log.cache_scope = authenticate(
                    Headers(scope=scope), self._settings, scope["path"] not in self._keyless_paths
                )
            await (self._admit if scope["method"] == "POST" else self._app)(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except SendTimeoutError:
            request_log.facts["error"] = "client_stalled"
        except Exception as error:
            if has_started:
                raise
            await self._error_response(scope["path"], error)(scope, receive, send_with_id)
        finally:
            # The route's own pattern: the path is the client's text.
            route = getattr(scope.get("route"), "path", "-")
            facts = "".join(f" {name}={value}" for name, value in request_log.facts.items())
            level = logging.DEBUG if route in ("/health", "/metrics") and request_log.status == 200 else logging.INFO
            milliseconds = (time.perf_counter() - started) * 1000
            logger.log(
                level,
                "%s %s %s %d %.0fms%s",
                request_log.id,
                scope["method"],
                route,
                request_log.status,
                milliseconds,
                facts,
            )

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits, num_bytes, is_read = self._settings.limits, 0, False
        overloaded = ApiError(
            503, "The server has too many open requests. Try again soon.", code="server_is_overloaded"
        )
        if self._num_open >= limits.max_open_requests:
            raise overloaded

        deadline = asyncio.get_running_loop().time() + limits.client_timeout

        async def receive_within_limits() -> Message:
            nonlocal num_bytes, is_read
            try:
                async with asyncio.timeout_at(None if is_read else deadline):
                    message = await receive()
            except TimeoutError:
                raise ApiError(408, "The request's body took too long to arrive (--client-timeout).") from None
            is_read, size = not message.get("more_body"), len(message.get("body", b""))
            num_bytes += size
            self._num_body_bytes += size
            limits.check_size(num_bytes)
            if size and self._num_body_bytes > _MAX_FULL_BODIES * limits.max_body_bytes:
                raise overloaded
            return message

        self._num_open += 1
        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._num_open -= 1
            self._num_body_bytes -= num_bytes
