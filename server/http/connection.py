"""uvicorn's httptools protocol, with two things that only its slower h11 protocol has."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEADER_BYTES = 2**16
_UPGRADE_HEADER = re.compile(rb"\r\nupgrade:[^\r\n]*(?=\r\n)", re.IGNORECASE)


class HttpConnection(HttpToolsProtocol):
    """Bounds the size of headers, and serves a request that offers an upgrade as plain HTTP/1.1."""

    _is_in_body = False
    _num_header_bytes = 0  # received since the parser last finished the headers or a piece of the body

    def data_received(self, data: bytes | memoryview) -> None:
        if not self._is_in_body:
            # Java's HttpClient offers h2c with every request, and httptools skips the body of such a request.
            head, blank_line, body = bytes(data).partition(b"\r\n\r\n")
            data = _UPGRADE_HEADER.sub(b"", head + blank_line) + body
        self._num_header_bytes += len(data)
        super().data_received(data)
        if self._num_header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than {_MAX_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._is_in_body, self._num_header_bytes = True, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_body = False
        super().on_message_complete()
