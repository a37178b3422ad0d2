"""Builds the front's half of the service, tokenizer and template, while the engine's process loads the model."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from chat_templates.prompt.template import ChatTemplate
from decoding.model.description import describe_model
from decoding.vocabulary import Vocabulary
from server.config.settings import ServiceSettings
from server.errors import StartError
from server.service.engine_client import EngineClient
from server.service.engine_process import EngineLink, EngineProcess
from server.service.prepare import Preparer
from server.service.turns import TurnService

logger = logging.getLogger(__name__)


def load_service(settings: ServiceSettings, engine: EngineProcess | EngineLink) -> TurnService:
    options = settings.model
    try:
        try:
            chat_template = settings.chat_template_file and Path(settings.chat_template_file).read_text("utf-8-sig")
            description = describe_model(options, chat_template)
        except (OSError, ValueError):
            engine.wait_until_accepted()  # if both sides refuse the model, the engine names the better cause
            raise
        # Each side builds a vocabulary of its own. Their aliases for control tokens differ, but only ids cross.
        build = partial(
            Vocabulary, description.tokenizer.backend_tokenizer, description.end_ids, description.num_logits
        )
        with ThreadPoolExecutor(1) as pool:
            building = pool.submit(build)
            engine.wait_until_accepted()
            facts = engine.load(description.num_tokens, build)
        vocabulary = building.result()
        max_length = _max_length(options.max_length, description.max_length, facts.pool_tokens)
        template = ChatTemplate(description.tokenizer, vocabulary, max_length, settings.call_format)
        if settings.grammar_engine == "outlines" and not template.calls.format.is_plain_json:
            raise ValueError(
                f"Outlines cannot mask {template.calls.format.name} calls; use --grammar-engine llguidance"
            )
    except (OSError, ValueError) as error:
        raise StartError(f"cannot serve {options.name}: {' '.join(str(error).split())}") from None
    figures = template.description, max_length, facts.pool_tokens, facts.device_name
    logger.info("%s; context of %d tokens; KV pool of %d tokens; on %s", *figures)
    preparer = Preparer(template, vocabulary, description.default_sampling, max_length, settings)
    return TurnService(EngineClient(engine, facts.max_num_seqs, engine.front_index, settings.num_fronts), preparer)


def _max_length(asked: int | None, model_limit: int, pool_tokens: int) -> int:
    if (asked or 2) > pool_tokens:
        raise StartError(
            f"the KV pool holds only {pool_tokens} tokens; raise --kv-cache-memory-bytes or lower --max-model-len"
        )
    return asked or min(model_limit, pool_tokens)
