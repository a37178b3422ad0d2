"""Reads a checkpoint's config.json."""

from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from decoding.model.errors import UnsupportedModelError
from decoding.model.settings import ModelSettings


def read_config(settings: ModelSettings) -> Any:
    try:
        config = AutoConfig.from_pretrained(settings.name, trust_remote_code=settings.trusts_remote_code)
    except StrictDataclassError as error:
        raise ValueError(f"its config.json is not valid: {error}") from error
    if config.is_encoder_decoder or not getattr(config.get_text_config(), "is_causal", True):
        raise UnsupportedModelError(f"'{config.model_type}' is not a decoder-only language model")
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError("its weights are quantized; serve the original bf16 or fp16 checkpoint")
    return config


def context_length(config: Any, asked: int | None) -> int:
    """The most tokens of prompt and reply: what was asked for, or else the model's limit."""
    limit = _model_limit(config.get_text_config())
    if asked is not None and asked > limit:
        raise ValueError(f"--max-model-len is {asked}, but the model's limit is {limit}")
    return asked or limit


def _model_limit(config: Any) -> int:
    if not (limit := getattr(config, "max_position_embeddings", None)):
        raise UnsupportedModelError("its config does not give the context's length as max_position_embeddings")
    rope = getattr(config, "rope_parameters", None) or {}
    original_limit = rope.get("original_max_position_embeddings") or limit
    # Past its original length, LongRoPE changes the angles of the whole batch, and so other requests' replies.
    if rope.get("rope_type") == "longrope":
        return original_limit
    # These stretch the context by their factor, and publishers often leave the old limit in place.
    if rope.get("rope_type") in ("linear", "yarn") and rope.get("factor"):
        return max(limit, int(original_limit * rope["factor"]))
    return limit
