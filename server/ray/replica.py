"""One replica: the whole application with its own engine, called through Ray instead of a socket."""

import asyncio
import threading
from argparse import Namespace
from collections.abc import AsyncGenerator
from concurrent.futures import Future

from starlette.types import Message, Scope

from server.app import create_app
from server.config.flags import service_settings, set_up_logging
from server.config.settings import ApiSettings
from server.service.model_source import check_source
from server.service.turns import TurnService


class Replica:
    def __init__(self, options: Namespace, settings: ApiSettings) -> None:
        set_up_logging(options.log_level)
        check_source(options.model)
        from server.service.load import load_service, tune_interpreter  # slow, and of no use on Ray's driver

        loaded: Future[TurnService] = Future()

        def run_engine() -> None:
            # The thread that loads the model must also run it: a second team of OpenMP threads would slow it.
            try:
                loaded.set_result(service := load_service(service_settings(options, settings.limits)))
            except Exception as error:
                loaded.set_exception(error)
            else:
                service.engine.run_engine()

        threading.Thread(target=run_engine, name="engine", daemon=True).start()
        self._service = loaded.result()
        self._app = create_app(self._service, settings)
        tune_interpreter()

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
