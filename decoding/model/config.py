"""Reads a checkpoint's config.json."""

from typing import Any

from transformers import AutoConfig

from decoding.model.errors import UnsupportedModelError
from decoding.model.settings import ModelSettings


def read_config(settings: ModelSettings) -> Any:
    config = AutoConfig.from_pretrained(settings.name, trust_remote_code=settings.trusts_remote_code)
    if config.is_encoder_decoder:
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
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length, LongRoPE changes the angles of the whole batch, and so other requests' replies.
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's way to extend it leaves the old limit in place
        return max(config.max_position_embeddings, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return config.max_position_embeddings
