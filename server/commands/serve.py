"""Runs `tooljig serve`: the main thread loads and then watches the engine's process, and another serves HTTP."""

import logging
import socket
import threading
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

from server.commands.signals import exit_at_once_on_signals, handle_signals
from server.commands.welcome import print_welcome
from server.config.logs import set_up_logging
from server.config.settings import ServeSettings, is_loopback
from server.errors import EngineDiedError, StartError
from server.http.middleware import with_middleware
from server.http.server import HttpServer, still_loading
from server.playground import STATIC_FILES
from server.protocols.errors import error_response
from server.ray.launch import serve_replicas
from server.service.start import run_service

if TYPE_CHECKING:
    from decoding.model.load import ModelLoader
    from server.commands.fronts import OtherFronts
    from server.service.engine_process import EngineProcess
    from server.service.turns import TurnService

logger = logging.getLogger(__name__)


def serve(settings: ServeSettings, loader_class: "type[ModelLoader] | None" = None) -> None:
    """A benchmark passes its own `loader_class`, to simulate the device."""
    set_up_logging(settings.log_level)
    if settings.is_default_model:
        logger.warning("No model was given, so the default is served: %s", settings.service.model.name)
    if settings.replicas:
        _serve_on_ray(settings)
        return
    listener = _bind(settings.host, settings.port)  # first, so that a taken port is reported before any long wait
    if not is_loopback(listener.getsockname()[0]):
        settings = replace(settings, api=settings.api.made_public())
    _serve_here(settings, listener, loader_class)


def _serve_here(settings: ServeSettings, listener: socket.socket, loader_class: "type[ModelLoader] | None") -> None:
    api, address = settings.api, listener.getsockname()[:2]
    loading_app = with_middleware(still_loading, api, error_response, STATIC_FILES)
    http = HttpServer(loading_app, api.limits.client_timeout, settings.shutdown_timeout_s)
    ready: EngineProcess | None = None
    others: OtherFronts | None = None

    def run_http() -> None:
        try:
            http.run([listener])
        finally:
            if others is not None:
                others.wait()  # they need the engine and the store until they have drained
            if ready is not None:
                ready.stop()

    def on_signal(number: int, frame: FrameType | None) -> None:
        http.handle_exit(number, frame)
        if others is not None:
            others.pass_on(number)

    def on_ready(service: "TurnService", engine: "EngineProcess") -> None:
        # These are slow, and /health must answer before that.
        from server.app import create_app
        from server.commands.fronts import OtherFronts

        nonlocal ready, others
        ready, others = engine, OtherFronts(settings, engine) if settings.service.num_fronts > 1 else None
        shared = others.load(listener, service) if others is not None else None
        http.app, http.fail_replies = create_app(service, api, shared), service.engine.fail_jobs
        handle_signals(on_signal)
        if others is not None:
            others.serve()
        print_welcome(api, *address)

    exit_at_once_on_signals()
    thread = threading.Thread(target=run_http, name="http")
    thread.start()
    try:
        run_service(settings.service, on_ready, loader_class)
    except EngineDiedError as error:
        logger.error("The engine has died: %s", error)
        raise SystemExit(1) from error
    finally:
        if others is not None:
            others.fail()
        http.should_exit = True
        thread.join()


def _serve_on_ray(settings: ServeSettings) -> None:
    host, port = settings.host, settings.port
    # A running cluster's proxy may hold the port already, or be on another machine.
    if settings.ray_address is None or port == 0:
        with _bind(host, port) as listener:
            host, port = listener.getsockname()[:2]
    # That proxy also keeps its own address, whatever --host says.
    is_public = settings.ray_address is not None or not is_loopback(host)
    api = settings.api.made_public() if is_public else settings.api
    serve_replicas(replace(settings, host=host, port=port, api=api), partial(print_welcome, api))


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()  # with SO_REUSEADDR, binding alone does not reserve the port
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from None
    return listener
