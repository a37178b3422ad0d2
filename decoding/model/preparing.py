"""Readies a model's modules for a device."""

from typing import Any

import torch
from torch import Tensor, nn

from decoding.model.linears import pack_linear
from decoding.model.modules import (
    ATTENTION_LAYER_TYPES,
    Operations,
    UnsupportedModelError,
    fuse_modules,
    replace_modules,
)
from decoding.model.recurrent import is_mixer, wrap_mixers


def keep_text_part(model: Any) -> None:
    """A multimodal model's other towers run only on images and sound, which no request holds."""
    if hasattr(model.base_model, "language_model"):
        for name in [name for name, _ in model.base_model.named_children() if name != "language_model"]:
            setattr(model.base_model, name, nn.Identity())


def check_layers(model: Any) -> None:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    others = [kind for kind in kinds if kind not in ATTENTION_LAYER_TYPES]
    num_convolutions = sum(isinstance(module, nn.Conv1d) for module in model.modules())
    if max(len(others), num_convolutions) > sum(map(is_mixer, model.modules())):
        kind = others[0] if others else "convolution"
        raise UnsupportedModelError(f"{type(model).__name__} has '{kind}' layers of a kind that is not supported")
    if any(hasattr(module, "sinks") for module in model.modules()):
        raise UnsupportedModelError(f"{type(model).__name__} uses attention sinks, which are not supported")


def prepare_model(model: Any, device: torch.device) -> None:
    """Without a GPU, `decoding.model.gpu` is never imported: it needs Triton."""
    keep_text_part(model)
    check_layers(model)
    wrap_mixers(model)
    model.eval().requires_grad_(False)
    if device.type == "cpu":
        _prepare_for_cpu(model)
    else:
        from decoding.model.gpu.layers import prepare_for_gpu

        prepare_for_gpu(model, device)


def _prepare_for_cpu(model: Any) -> None:
    fuse_modules(model, Operations(), torch.device("cpu"))
    replace_modules(model, lambda module: pack_linear(module) if type(module) is nn.Linear else module)
    # Activations are fp32 on the CPU. Embedding tables and experts are large, so they keep their type.
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(_as_float)
        elif type(module).__name__.endswith("Experts") and list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(_in_weight_type)
            module.register_forward_hook(_as_float)
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()


def _in_weight_type(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    dtype = next(module.parameters()).dtype
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def _as_float(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.float()
