"""Builds the service for a model: checkpoint, runner, engine and template."""

import ctypes
import gc
import logging
import platform
import sys
from pathlib import Path

from chat_templates.prompt.template import ChatTemplate
from decoding.batch import Runner
from decoding.engine.engine import Engine, EngineSettings
from decoding.model.gpu.memory import MIN_POOL_TOKENS, eager_pool_bytes
from decoding.model.layers.fused import UnsupportedModelError
from decoding.model.layers.recurrent import is_mixer
from decoding.model.load import Checkpoint, load_checkpoint
from decoding.model.prepare import eager_runner
from decoding.model.settings import ModelSettings
from server.config.settings import ServiceSettings
from server.errors import StartError
from server.service.prepare import Preparer
from server.service.turns import TurnService

logger = logging.getLogger(__name__)


def load_service(settings: ServiceSettings) -> TurnService:
    options = settings.model
    try:
        checkpoint = load_checkpoint(
            options.name,
            options.dtype,
            options.device,
            chat_template=settings.chat_template_file and Path(settings.chat_template_file).read_text("utf-8-sig"),
            trusts_remote_code=options.trusts_remote_code,
            cpu_mode=options.cpu_mode,
        )
        vocabulary = checkpoint.vocabulary
        runner, max_step_tokens = _start_runner(checkpoint, options)
        pool_tokens = runner.num_pages * runner.page_size
        max_length = _max_length(options.max_length, checkpoint.max_context, pool_tokens)
        template = ChatTemplate(checkpoint.tokenizer, vocabulary, max_length, settings.call_format)
        if settings.grammar_engine == "outlines" and not template.calls.format.is_plain_json:
            raise ValueError(
                f"Outlines cannot mask {template.calls.format.name} calls; use --grammar-engine llguidance"
            )
    except (OSError, ValueError, UnsupportedModelError) as error:
        raise StartError(f"cannot serve {options.name}: {' '.join(str(error).split())}") from None
    engine_settings = EngineSettings(
        options.max_num_seqs,
        max_step_tokens,
        uses_drafts=settings.uses_drafts,
        caches_prefixes=settings.caches_prefixes,
    )
    facts = template.description, max_length, pool_tokens, checkpoint.model.get_input_embeddings().weight.device
    logger.info("%s; context of %d tokens; KV pool of %d tokens; on %s", *facts)
    preparer = Preparer(template, vocabulary, checkpoint.default_sampling, max_length, settings)
    return TurnService(Engine(runner, vocabulary, engine_settings), preparer)


def tune_interpreter() -> None:
    """For the process that runs the engine, once all is loaded."""
    gc.freeze()  # a full collection would otherwise walk all of torch and transformers in mid-step
    gc.enable()
    if platform.libc_ver()[0] == "glibc":  # it would keep the memory of the weights' earlier copies
        ctypes.CDLL(None).malloc_trim(0)
    # The engine gives up the GIL at every tensor operation, and must not wait the default 5 ms to get it back.
    sys.setswitchinterval(0.0002)


def _start_runner(checkpoint: Checkpoint, options: ModelSettings) -> tuple[Runner, int]:
    """The runner for the model's device, and the most tokens that it takes in a step."""
    model, num_tokens = checkpoint.model, checkpoint.vocabulary.num_tokens
    device = model.get_input_embeddings().weight.device
    if device.type == "cpu" or any(map(is_mixer, model.modules())):
        pool_bytes = options.kv_cache_bytes
        if device.type == "cuda":
            pool_bytes = eager_pool_bytes(model, options.gpu_memory_utilization, pool_bytes)
        runner = eager_runner(model, num_tokens, pool_bytes)
        return runner, options.max_step_tokens or runner.default_step_tokens
    from decoding.model.gpu.start import GpuSettings, default_step_tokens, start_runner  # needs Triton

    max_length = min(options.max_length or checkpoint.max_context, checkpoint.max_context)
    settings = GpuSettings(
        max_length,
        options.max_step_tokens or default_step_tokens(device),
        options.max_num_seqs,
        options.gpu_memory_utilization,
        options.kv_cache_bytes,
        min_pool_tokens=max_length if options.max_length else min(max_length, MIN_POOL_TOKENS),
    )
    return start_runner(model, num_tokens, settings), settings.max_step_tokens


def _max_length(asked: int | None, model_limit: int, pool_tokens: int) -> int:
    if asked is not None and asked > model_limit:
        raise StartError(f"--max-model-len is {asked}, but the model's limit is {model_limit}")
    if (asked or 2) > pool_tokens:
        raise StartError(
            f"the KV pool holds only {pool_tokens} tokens; raise --kv-cache-memory-bytes or lower --max-model-len"
        )
    return asked or min(model_limit, pool_tokens)
