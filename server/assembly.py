"""Builds the service for a model: checkpoint, runner, engine and template."""

import logging
from argparse import Namespace

from chat_templates.template import ChatTemplate, NoTemplateError
from decoding.engine.engine import Engine, EngineSettings
from decoding.engine.worker import Worker
from decoding.model.loading import load_checkpoint
from decoding.model.modules import UnsupportedModelError
from decoding.model.runner import EagerRunner
from server.engine_client import EngineClient
from server.errors import StartError
from server.service import TurnService

logger = logging.getLogger(__name__)


def load_service(options: Namespace) -> TurnService:
    try:
        checkpoint = load_checkpoint(options.model, options.dtype, options.device)
        vocabulary = checkpoint.vocabulary
        runner = EagerRunner(checkpoint.model, vocabulary.num_tokens, options.kv_cache_memory_bytes)
        pool_tokens = runner.num_pages * runner.page_size
        max_length = _max_length(options.max_model_len, checkpoint.max_context, pool_tokens)
        template = ChatTemplate(checkpoint.tokenizer, vocabulary, max_length)
    except (OSError, ValueError, UnsupportedModelError, NoTemplateError) as error:
        raise StartError(f"cannot serve {options.model}: {' '.join(str(error).split())}") from None
    settings = EngineSettings(
        options.max_num_seqs,
        options.max_num_batched_tokens or runner.default_step_tokens,
        uses_drafts=not options.no_drafts,
        caches_prefixes=not options.no_prefix_cache,
    )
    logger.info("%s; context of %d tokens; KV pool of %d tokens", template.description, max_length, pool_tokens)
    engine = EngineClient(Worker(Engine(runner, vocabulary, settings)))
    return TurnService(engine, template, vocabulary, checkpoint.default_sampling, max_length)


def _max_length(asked: int | None, model_limit: int, pool_tokens: int) -> int:
    if asked is not None and asked > model_limit:
        raise StartError(f"--max-model-len is {asked}, but the model's limit is {model_limit}")
    if (asked or 2) > pool_tokens:
        raise StartError(
            f"the KV pool holds only {pool_tokens} tokens; raise --kv-cache-memory-bytes or lower --max-model-len"
        )
    return asked or min(model_limit, pool_tokens)
