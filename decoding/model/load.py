"""Reads a checkpoint. What cannot run is refused from its configuration, before the weights are fetched."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils import cached_file

from decoding.model.devices import choose_device
from decoding.model.layers.fused import ATTENTION_NAME, UnsupportedModelError
from decoding.model.memory import available_bytes, gibibytes
from decoding.model.prepare import check_layers, keep_text_part, prepare_model
from decoding.model.settings import CpuMode
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary

# Tokens that end a turn, and that some checkpoints leave out of their end tokens.
_TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>")
_LLAMA_CALL_END = "<|eom_id|>"  # no template of Llama's writes it by default


@dataclass(frozen=True)
class Checkpoint:
    model: Any  # transformers' causal language model, on its device
    tokenizer: Any
    vocabulary: Vocabulary
    default_sampling: Sampling
    max_context: int


def load_checkpoint(
    name: str,
    dtype: str = "auto",
    device: str = "auto",
    *,
    chat_template: str | None = None,
    trusts_remote_code: bool = False,
    cpu_mode: CpuMode = "kernels",
) -> Checkpoint:
    """Load from a hub name or a folder."""
    target = choose_device(device)
    config = AutoConfig.from_pretrained(name, trust_remote_code=trusts_remote_code)
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    loader = AutoModelForImageTextToText if is_multimodal and not is_causal else AutoModelForCausalLM
    if not (is_multimodal or is_causal or trusts_remote_code) or config.is_encoder_decoder:
        raise UnsupportedModelError(f"'{config.model_type}' is not a decoder-only language model")
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError("its weights are quantized; serve the original bf16 or fp16 checkpoint")
    with torch.device("meta"):
        outline = loader.from_config(config, trust_remote_code=trusts_remote_code)
    _check_outline(outline, dtype, target)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trusts_remote_code)
    tokenizer.chat_template = chat_template or tokenizer.chat_template or _processor_template(name)
    if not tokenizer.chat_template:
        raise ValueError("it has no chat template; serve its instruction-tuned version, or give --chat-template")
    model, report = loader.from_pretrained(
        name,
        dtype=dtype,
        attn_implementation=ATTENTION_NAME,
        trust_remote_code=trusts_remote_code,
        output_loading_info=True,
    )
    keep_text_part(model)
    # transformers fills them with random numbers, and only logs it.
    if missing := sorted(model.state_dict().keys() & report["missing_keys"]):
        raise ValueError(f"its checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}")
    text_config, generation = model.config.get_text_config(), model.generation_config
    with ThreadPoolExecutor(1) as pool:
        end_ids = _end_ids(tokenizer, generation)
        building = pool.submit(Vocabulary, tokenizer.backend_tokenizer, end_ids, text_config.vocab_size)
        prepare_model(model, target, cpu_mode)
    vocabulary = building.result()
    return Checkpoint(model, tokenizer, vocabulary, _default_sampling(generation), _max_context(text_config))


def _check_outline(model: Any, dtype: str, device: torch.device) -> None:
    """The model has no weights yet."""
    keep_text_part(model)
    check_layers(model)
    needed = sum(
        p.numel() * (p.dtype if dtype == "auto" else getattr(torch, dtype)).itemsize for p in model.parameters()
    )
    if device.type == "cpu" and needed > (available := available_bytes()):
        raise ValueError(
            f"its weights take {gibibytes(needed)}, and {gibibytes(available)} of memory are free; "
            "use a smaller model, or --dtype bfloat16"
        )


def _processor_template(name: str) -> str | None:
    """Where some multimodal checkpoints keep their only one."""
    try:
        return json.loads(Path(cached_file(name, "chat_template.json") or "").read_bytes()).get("chat_template")
    except OSError:
        return None


def _end_ids(tokenizer: Any, generation: Any) -> set[int]:
    declared = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    names = [_LLAMA_CALL_END, *(name for name in _TURN_ENDS if name in str(tokenizer.chat_template))]
    return {*declared, tokenizer.eos_token_id, *map(tokenizer.get_added_vocab().get, names)} - {None}


def _default_sampling(generation: Any) -> Sampling:
    """The settings that the publisher wrote down, and OpenAI's defaults for the others."""
    written = generation.to_diff_dict()
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    settings = {name: written[name] for name in names if written.get(name) is not None}
    if written.get("do_sample") is False:
        settings["temperature"] = 0.0
    return Sampling(**settings)


def _max_context(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length, LongRoPE changes the angles of the whole batch, and so other requests' replies.
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's way to extend it leaves the old limit in place
        return max(config.max_position_embeddings, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return config.max_position_embeddings
