"""Readies a model's modules for a device."""

from typing import Any

import torch
from torch import Tensor, nn

from decoding.model.cpu import has_kernels
from decoding.model.eager.linears import pack_linear
from decoding.model.eager.runner import EagerRunner
from decoding.model.layers.fused import (
    ATTENTION_LAYER_TYPES,
    Operations,
    UnsupportedModelError,
    dense_mlp,
    fuse_modules,
    replace_modules,
)
from decoding.model.layers.recurrent import is_mixer, wrap_mixers
from decoding.model.settings import CpuMode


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


def prepare_model(model: Any, device: torch.device, cpu_mode: CpuMode = "kernels") -> None:
    """Without a GPU, its layers are never imported: they need Triton."""
    keep_text_part(model)
    check_layers(model)
    wrap_mixers(model)
    model.eval().requires_grad_(False)
    if device.type == "cpu":
        _prepare_for_cpu(model, cpu_mode)
    elif cpu_mode == "int8":
        raise ValueError("--quantize int8 is for the CPU; leave it out, or use --device cpu")
    else:
        from decoding.model.gpu.layers import prepare_for_gpu

        prepare_for_gpu(model, device)


def eager_runner(model: Any, num_tokens: int, pool_bytes: int | None) -> EagerRunner:
    return getattr(model, "runner_class", EagerRunner)(model, num_tokens, pool_bytes)


def _suits_kernels(model: Any, width_unit: int) -> bool:
    def suits(layer: Any) -> bool:
        if (mlp := dense_mlp(layer)) is None:
            return False
        widths = (layer.self_attn.o_proj.in_features, *mlp.down_proj.weight.shape)
        return layer.self_attn.head_dim % 32 == 0 and not any(width % width_unit for width in widths)

    layers = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
    return has_kernels() and model.dtype == torch.bfloat16 and bool(layers) and all(map(suits, layers))


def _use_kernels(model: Any, cpu_mode: CpuMode) -> None:
    from decoding.model.cpu.linear_12bit import CompactLinear, TiedEmbedding
    from decoding.model.cpu.runner import KernelLayer, KernelRunner

    pack: Any = CompactLinear
    if cpu_mode == "int8":
        from decoding.model.cpu.linear_int8 import Int8Linear

        pack = Int8Linear
    replace_modules(model, lambda module: KernelLayer(module, mlp, pack) if (mlp := dense_mlp(module)) else module)
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    model.lm_head, model.runner_class = pack(model.lm_head), KernelRunner
    if is_tied and pack is CompactLinear:
        model.set_input_embeddings(TiedEmbedding(model.lm_head))


def _prepare_for_cpu(model: Any, cpu_mode: CpuMode) -> None:
    fuse_modules(model, Operations(), torch.device("cpu"))
    if cpu_mode != "plain" and _suits_kernels(model, 64 if cpu_mode == "int8" else 32):
        _use_kernels(model, cpu_mode)
    elif cpu_mode == "int8":
        raise ValueError("--quantize int8 needs AVX-512 BF16 without AMX, and a dense bf16 model like Llama or Qwen3")
    replace_modules(model, lambda module: pack_linear(module) if type(module) is nn.Linear else module)
    # Activations are fp32 on the CPU. Embedding tables and experts are large, so they keep their type.
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.weight.data = module.weight.data.clone()  # or it would keep the whole checkpoint's file mapped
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
