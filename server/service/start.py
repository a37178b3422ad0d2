"""Loads the model and runs its engine, for `tooljig serve` and for each Ray replica."""

import gc
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from chat_templates.request import Message, RequestError, TurnRequest
from server.config.settings import ServiceSettings
from server.errors import StartError
from server.service.model_source import check_source

if TYPE_CHECKING:
    from decoding.model.load import ModelLoader
    from server.service.turns import TurnService

logger = logging.getLogger(__name__)


def run_service(
    settings: ServiceSettings,
    on_ready: Callable[["TurnService"], None],
    loader_class: "type[ModelLoader] | None" = None,
) -> None:
    """Returns when the engine is stopped.

    One thread both loads the model and steps it: a second team of OpenMP threads would slow every operation.
    """
    logger.info("Loading %s", settings.model.name)
    check_source(settings.model.name)
    gc.disable()  # collections would only slow the imports
    # Slow, so a wrong name is reported first.
    from decoding.model.load import ModelLoader
    from server.service.load import load_service, tune_interpreter

    gc.freeze()
    gc.enable()
    service = load_service(settings, loader_class or ModelLoader)
    if settings.defaults.template_options:
        _check_template_options(service)
    tune_interpreter()
    on_ready(service)
    service.engine.run_engine()


def _check_template_options(service: "TurnService") -> None:
    """Options that the template refuses would otherwise fail every request."""
    try:
        service.preparer.render(TurnRequest((Message("user", "Hi"),)), "")
    except RequestError as error:
        raise StartError(f"cannot use --default-chat-template-kwargs: {error}") from None
