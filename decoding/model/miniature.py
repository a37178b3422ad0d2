"""Builds a small copy of a model, with random weights, that takes the same paths through its code.

It keeps every layer and the size of a head, as other settings list things for each layer or for each dimension
of a head. Sizes go by the names that transformers' configs use; one with an unknown name stays as it is.
"""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer

VOCAB_SIZE = 128
WINDOW = 7
_EFFECTIVE_DEPTH = 4
_MAX_PARAMETERS = 250_000_000
# The most that each setting may be, by a pattern for its name.
_LIMITS = {
    r".*vocab_size.*": VOCAB_SIZE,
    r".*_token_id": VOCAB_SIZE - 1,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|moe_hidden_size|n_inner|d_?ff": 32,
    r"num_(global_)?key_value_heads|linear_num_(key|value)_heads": 2,
    r"n_group|topk_group": 1,
    # Every token goes to both experts, or a rounding error could send it to another one.
    r"(moe_)?num_(local_)?experts|n_routed_experts|num_experts_per_tok|top_k_experts|moe_k|moe_topk": 2,
}
# Settings that make a model act differently past some position.
_POSITIONS = r".*window(_size)?|attention_chunk_size|index_topk|floor_scale|original_max_position_embeddings"


def build_miniature(config: Any, max_length: int, build_outline: Callable[[Any], Any]) -> Any:
    """In fp32. `build_outline` makes a config's model without weights. Windows within `max_length` become `WINDOW`."""
    model = build_outline(_shrink(config, max_length)).float()
    if model.num_parameters() > _MAX_PARAMETERS:
        raise ValueError("its config has sizes with unknown names")
    model.to_empty(device="cpu").eval().requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.zero_()
        model.initialize_weights()
        # transformers' own weights are so small that attention would hardly show in the logits.
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=max(weight.shape[-1], 64) ** -0.5)
            else:
                weight.mul_(0.5).add_(torch.randn_like(weight), alpha=0.05)
    model.tie_weights()
    return model


def damp_layers(model: Any) -> None:
    """Scales down what each decoder layer adds. Through 60 random layers, a rounding error can grow to 100%."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def damp(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        is_residual = inputs and isinstance(output, torch.Tensor) and output.shape == inputs[0].shape
        return inputs[0] + (output - inputs[0]) * min(_EFFECTIVE_DEPTH / len(layers), 1) if is_residual else output

    for layer in layers:
        layer.register_forward_hook(damp)


def _shrink(config: Any, max_length: int) -> Any:
    small = copy.deepcopy(config)
    text = small.get_text_config()
    settings = text.to_dict()
    width_name, heads_name = (text.attribute_map.get(name, name) for name in ("hidden_size", "num_attention_heads"))
    width, num_heads = settings[width_name], settings[heads_name]
    head_dim = settings.get("head_dim") or width // num_heads
    is_grouped = (settings.get("num_key_value_heads") or num_heads) < num_heads
    settings[heads_name] = few_heads = 4 if is_grouped else min(num_heads, 2)
    settings[width_name] = few_heads * head_dim if width == num_heads * head_dim else 64
    # Through the constructor, so that the settings that follow from these are worked out again.
    vars(text).update(vars(type(text).from_dict(_shrunk("", settings, max_length))))
    for tower in (getattr(small, name) for name in small.sub_configs):
        if tower is not text and hasattr(tower, "num_hidden_layers") and not hasattr(tower, "layer_types"):
            tower.num_hidden_layers = 1
    return small


def _shrunk(name: str, value: Any, max_length: int) -> Any:
    if isinstance(value, dict):
        return {key: _shrunk(str(key), item, max_length) for key, item in value.items()}
    if isinstance(value, list):
        return [_shrunk(name, item, max_length) for item in value]
    if type(value) is not int:
        return value
    if re.fullmatch(_POSITIONS, name) and value < max_length:
        return min(value, WINDOW)
    return min([value, *(limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))])
