"""An HTTP client that takes little CPU, as it shares the cores with the server that it measures."""

import asyncio
from typing import Any

import httptools

_HEAD = b"POST %b HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


class Connection(asyncio.Protocol):
    """Kept alive, with one request at a time. The `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._reply: asyncio.Future[bytes] = asyncio.Future()

    async def post(self, path: str, body: bytes) -> bytes:
        self._body, self._reply = bytearray(), asyncio.Future()
        self.transport.write(_HEAD % (path.encode(), len(body)) + body)
        return await self._reply

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if not self._reply.done():
            self._reply.set_exception(ConnectionError("the server closed the connection"))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) == 200:
            self._reply.set_result(bytes(self._body))
        else:
            self._reply.set_exception(RuntimeError(f"the server answered {status}: {self._body.decode()}"))
