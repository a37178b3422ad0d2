"""The HTTP server: uvicorn, with an application that can be replaced and a shutdown that answers every request."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from decoding.constraints.worker import refuse_waiting_jobs
from server.errors import ShutdownError
from server.http.connection import HttpConnection
from server.http.errors import ApiError

# For an error to reach its client.
_ERROR_DELIVERY_S = 1


async def still_loading(scope: Scope, receive: Receive, send: Send) -> None:
    raise ApiError(503, "The model is still loading. Try again soon.", code="model_loading")


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, client_timeout_s: int, shutdown_timeout_s: int) -> None:
        config = uvicorn.Config(
            self._dispatch,
            interface="asgi3",
            loop="uvloop",
            http=HttpConnection,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            access_log=False,
        )
        super().__init__(config)
        self.app = app
        self.fail_replies: Callable[[Exception], None] = lambda error: None  # ends those being generated
        self._client_timeout_s = client_timeout_s
        self._shutdown_timeout_s = shutdown_timeout_s

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # the kernel then drops a client that never reads the rest of its reply
            for listener in sockets or ():
                milliseconds = min(self._client_timeout_s, 10**6) * 1000
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own timeout would cut streams without a frame, and answer the rest with a bare 500."""
        refuse_waiting_jobs()
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._shutdown_timeout_s)
        self.fail_replies(ShutdownError())
        await asyncio.wait([draining], timeout=_ERROR_DELIVERY_S)
        for request in self.server_state.tasks:  # those still sending a body, or being prepared
            request.cancel(ShutdownError.code)
        await asyncio.wait([draining], timeout=_ERROR_DELIVERY_S)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)
