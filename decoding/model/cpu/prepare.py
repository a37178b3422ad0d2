"""Puts the CPU kernels into a model whose modules are already fused."""

from typing import Any

import torch

from decoding.model.cpu import has_kernels
from decoding.model.layers.fused import Operations, dense_layer, fuse_modules, is_builtin, replace_modules
from decoding.model.settings import CpuMode

_INT8_NEEDS = "--quantize int8 needs AVX-512 BF16 without AMX, and a dense bf16 model like Llama or Qwen3"


def check_int8(outline: Any, device: torch.device) -> None:
    """`outline` is the model without weights. This fuses its modules."""
    if device.type != "cpu":
        raise ValueError("--quantize int8 is for the CPU; leave it out, or use --device cpu")
    fuse_modules(outline, Operations(), torch.device("meta"))
    if not _suits_kernels(outline, "int8"):
        raise ValueError(_INT8_NEEDS)


def use_kernels(model: Any, cpu_mode: CpuMode) -> None:
    """Leaves the model as it is if the kernels do not suit it or the processor."""
    if cpu_mode == "plain" or not _suits_kernels(model, cpu_mode):
        if cpu_mode == "int8":
            raise ValueError(_INT8_NEEDS)
        return
    # Importing a kernel's module compiles it.
    from decoding.model.cpu.linear_12bit import CompactLinear, TiedEmbedding
    from decoding.model.cpu.runner import KernelLayer

    pack: Any = CompactLinear
    if cpu_mode == "int8":
        from decoding.model.cpu.linear_int8 import Int8Linear

        pack = Int8Linear
    replace_modules(model, lambda module: KernelLayer(dense, pack) if (dense := dense_layer(module)) else module)
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    model.lm_head = pack(model.lm_head)
    if is_tied and pack is CompactLinear:
        model.set_input_embeddings(TiedEmbedding(model.lm_head))


def has_kernel_layers(model: Any) -> bool:
    """By name, as importing the class would compile the kernels."""
    return any(type(module).__name__ == "KernelLayer" for module in model.modules())


def _suits_kernels(model: Any, cpu_mode: CpuMode) -> bool:
    width_unit = 64 if cpu_mode == "int8" else 32

    def suits(layer: Any) -> bool:
        if (dense := dense_layer(layer)) is None:
            return False
        widths = (dense.attention.o_proj.in_features, *dense.mlp.down_proj.weight.shape)
        return dense.attention.head_dim % 32 == 0 and not any(width % width_unit for width in widths)

    layers = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
    # Only the last layer runs the kernels, so the model's own code must do nothing between two layers.
    is_plain_stack = is_builtin(model) and bool(layers) and all(map(suits, layers))
    return has_kernels() and model.dtype == torch.bfloat16 and is_plain_stack
