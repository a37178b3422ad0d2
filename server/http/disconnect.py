"""Stops the work on a whole reply when its client has gone."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from fastapi import Request, Response

_CLIENT_CLOSED_REQUEST = 499


async def unless_disconnected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """The request's body must have been read: the only message left to receive is then the disconnect."""
    working, watching = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else Response(status_code=_CLIENT_CLOSED_REQUEST)
    finally:
        working.cancel()
        watching.cancel()
