"""Starts the service with its engine's process, for `tooljig serve` and for each Ray replica."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from chat_templates.request import Message, RequestError, TurnRequest
from server.config.settings import ServiceSettings
from server.errors import EngineDiedError, StartError
from server.service.engine_process import EngineLink, EngineProcess
from server.service.interpreter import tune_interpreter
from server.service.model_source import check_source

if TYPE_CHECKING:
    from decoding.model.load import ModelLoader
    from server.service.turns import TurnService

logger = logging.getLogger(__name__)


def run_service(
    settings: ServiceSettings,
    on_ready: Callable[["TurnService", EngineProcess], None],
    loader_class: "type[ModelLoader] | None" = None,
) -> None:
    """Returns when the engine is stopped, and raises `EngineDiedError` if it ends otherwise. Open jobs get it too."""
    logger.info("Loading %s", settings.model.name)
    check_source(settings.model.name)
    log_level = logging.getLevelName(logger.getEffectiveLevel())
    with EngineProcess(settings, loader_class, log_level) as engine:
        service = load_front(settings, engine)
        on_ready(service, engine)
        ending = engine.wait()
        if not engine.is_stopped:
            service.engine.fail_jobs(error := EngineDiedError(ending))
            raise error


def load_front(settings: ServiceSettings, engine: EngineProcess | EngineLink) -> "TurnService":
    with nullcontext() if settings.model.trusts_remote_code else _torch_hidden():
        gc.disable()  # collections would only slow the imports
        from server.service.load import load_service  # slow, so the engine's process is started first

        gc.freeze()
        gc.enable()
        service = load_service(settings, engine)
    if settings.defaults.template_options:
        _check_template_options(service)
    tune_interpreter()
    return service


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """transformers imports torch if it finds it, which takes seconds and memory that a tokenizer has no use for."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it says that torch is missing
    if "transformers" not in sys.modules:  # it looks only once
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules.get("torch", True) is None:
            del sys.modules["torch"]


def _check_template_options(service: "TurnService") -> None:
    """Options that the template refuses would otherwise fail every request."""
    try:
        service.preparer.render(TurnRequest((Message("user", "Hi"),)), "")
    except RequestError as error:
        raise StartError(f"cannot use --default-chat-template-kwargs: {error}") from None
