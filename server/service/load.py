"""Builds the service for a model: checkpoint, runner, engine and template."""

import ctypes
import gc
import logging
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chat_templates.prompt.template import ChatTemplate
from decoding.engine.engine import Engine, EngineSettings
from decoding.model.description import describe_model
from decoding.model.load import ModelLoader
from server.config.settings import ServiceSettings
from server.errors import StartError
from server.service.prepare import Preparer
from server.service.turns import TurnService

logger = logging.getLogger(__name__)


def load_service(settings: ServiceSettings, loader_class: type[ModelLoader] = ModelLoader) -> TurnService:
    """A benchmark passes its own `loader_class`, to simulate the device."""
    options = settings.model
    try:
        loader = loader_class(options)
        chat_template = settings.chat_template_file and Path(settings.chat_template_file).read_text("utf-8-sig")
        description = describe_model(options, chat_template)
        with ThreadPoolExecutor(1) as pool:
            building = pool.submit(description.build_vocabulary)
            runner, max_num_seqs, max_step_tokens, device_name = loader.load_runner(description.num_tokens)
        vocabulary = building.result()
        pool_tokens = runner.num_pages * runner.page_size
        max_length = _max_length(options.max_length, description.max_length, pool_tokens)
        template = ChatTemplate(description.tokenizer, vocabulary, max_length, settings.call_format)
        if settings.grammar_engine == "outlines" and not template.calls.format.is_plain_json:
            raise ValueError(
                f"Outlines cannot mask {template.calls.format.name} calls; use --grammar-engine llguidance"
            )
    except (OSError, ValueError) as error:
        raise StartError(f"cannot serve {options.name}: {' '.join(str(error).split())}") from None
    engine_settings = EngineSettings(
        max_num_seqs,
        max_step_tokens,
        uses_drafts=settings.uses_drafts,
        caches_prefixes=settings.caches_prefixes,
    )
    facts = template.description, max_length, pool_tokens, device_name
    logger.info("%s; context of %d tokens; KV pool of %d tokens; on %s", *facts)
    preparer = Preparer(template, vocabulary, description.default_sampling, max_length, settings)
    return TurnService(Engine(runner, vocabulary, engine_settings), preparer)


def tune_interpreter() -> None:
    """For the process that runs the engine, once all is loaded."""
    gc.freeze()  # a full collection would otherwise walk all of torch and transformers in mid-step
    gc.enable()
    if platform.libc_ver()[0] == "glibc":  # it would keep the memory of the weights' earlier copies
        ctypes.CDLL(None).malloc_trim(0)
    # The engine gives up the GIL at every tensor operation, and must not wait the default 5 ms to get it back.
    sys.setswitchinterval(0.0002)


def _max_length(asked: int | None, model_limit: int, pool_tokens: int) -> int:
    if (asked or 2) > pool_tokens:
        raise StartError(
            f"the KV pool holds only {pool_tokens} tokens; raise --kv-cache-memory-bytes or lower --max-model-len"
        )
    return asked or min(model_limit, pool_tokens)
