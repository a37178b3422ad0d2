"""Reads a checkpoint and readies its modules for a device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from decoding.model.linears import pack_linear
from decoding.model.modules import ATTENTION_NAME, Operations, UnsupportedModelError, fuse_modules, replace_modules
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary

_ATTENTION_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Checkpoint:
    model: Any  # transformers' causal language model, on its device
    tokenizer: Any
    vocabulary: Vocabulary
    default_sampling: Sampling
    max_context: int


def load_checkpoint(name: str, dtype: str = "auto", device: str = "auto") -> Checkpoint:
    """Load from a hub name or a folder. No code from the checkpoint runs."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch finds no CUDA device")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation=ATTENTION_NAME, trust_remote_code=False
    )
    config, generation = model.config.get_text_config(), model.generation_config
    end_ids = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, {*end_ids, tokenizer.eos_token_id} - {None}, config.vocab_size)
    prepare_model(model, torch.device(device))
    return Checkpoint(model, tokenizer, vocabulary, _default_sampling(generation), _max_context(config))


def prepare_model(model: Any, device: torch.device) -> None:
    """Without a GPU, `decoding.model.gpu` is never imported: it needs Triton."""
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if layer_types - _ATTENTION_LAYER_TYPES or any(isinstance(m, nn.Conv1d) for m in model.modules()):
        raise UnsupportedModelError(f"{type(model).__name__} has layers other than plain attention")
    model.eval().requires_grad_(False)
    if device.type == "cpu":
        _prepare_for_cpu(model)
    else:
        from decoding.model.gpu.layers import prepare_for_gpu

        prepare_for_gpu(model, device)


def _prepare_for_cpu(model: Any) -> None:
    fuse_modules(model, Operations(), torch.device("cpu"))
    replace_modules(model, lambda module: pack_linear(module) if type(module) is nn.Linear else module)
    # Activations are fp32 on the CPU. The embedding table is large and only looked up, so it keeps its type.
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, output: output.float())
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()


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
    return config.max_position_embeddings
