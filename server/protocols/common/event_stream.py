"""A response of server-sent events that sets no timer for each write, which would cost more than making the frame."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from server.http.request_log import request_log_of

KEEP_ALIVE_S = 15.0
CHECK_INTERVAL_S = 1.0


class EventStream(Response):
    """Closes `chunks` when the client disconnects, or has stopped reading for `stall_timeout_s`."""

    media_type = "text/event-stream"

    def __init__(self, chunks: AsyncGenerator[bytes], keep_alive: Callable[[], bytes], stall_timeout_s: float) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})
        self._chunks = chunks
        self._keep_alive = keep_alive
        self._stall_timeout_s = stall_timeout_s
        self._is_writing, self._last_write = False, time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The request's body must have been read: the only message left to receive is then the disconnect."""
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        tasks = writing, leaving = asyncio.create_task(self._write(send)), asyncio.ensure_future(receive())
        try:
            while True:
                await asyncio.wait(tasks, timeout=CHECK_INTERVAL_S, return_when=asyncio.FIRST_COMPLETED)
                if writing.done() or leaving.done():
                    break
                await self._check(send)
            if writing.done():
                writing.result()
        except TimeoutError:
            request_log_of(Request(scope)).facts["error"] = "client_stalled"
        finally:
            writing.cancel()
            leaving.cancel()

    async def _write(self, send: Send) -> None:
        async with aclosing(self._chunks):
            async for chunk in self._chunks:
                self._is_writing, self._last_write = True, time.monotonic()
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                self._is_writing = False
        self._is_writing, self._last_write = True, time.monotonic()
        await send({"type": "http.response.body", "body": b""})

    async def _check(self, send: Send) -> None:
        waited_s = time.monotonic() - self._last_write
        if self._is_writing and waited_s > self._stall_timeout_s:
            raise TimeoutError
        if not self._is_writing and waited_s > KEEP_ALIVE_S:
            self._last_write = time.monotonic()
            async with asyncio.timeout(self._stall_timeout_s):
                await send({"type": "http.response.body", "body": self._keep_alive(), "more_body": True})
