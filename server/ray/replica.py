"""One replica: the whole application with its own engine, called through Ray instead of a socket."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from dataclasses import replace

from ray import serve
from starlette.types import Message, Scope

from server.app import create_app
from server.config.logs import set_up_logging
from server.config.settings import ServeSettings
from server.service.start import run_service
from server.service.turns import TurnService


class Replica:
    def __init__(self, settings: ServeSettings) -> None:
        set_up_logging(settings.log_level)
        loaded: Future[TurnService] = Future()

        def run() -> None:
            try:
                run_service(settings.service, lambda service, _: loaded.set_result(service))
            except Exception as error:
                if loaded.done():
                    raise
                loaded.set_exception(error)

        threading.Thread(target=run, name="engine", daemon=True).start()
        self._service = loaded.result()
        replica_id = serve.get_replica_context().replica_id.unique_id
        self._app = create_app(self._service, replace(settings.api, replica_id=replica_id))

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if (failure := self._service.engine.failure) is not None:
            raise failure

    async def exchange(self, scope: Scope, body: bytes, affinity: str) -> AsyncGenerator[Message]:
        """The reply's ASGI messages. `affinity` is for the router. Ray cancels this when the client goes."""
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": body})
        running = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        running.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while message := await outgoing.get():
                yield message
            running.result()
        finally:
            running.cancel()
