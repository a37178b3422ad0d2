"""Readies for the CPU the modules that run on PyTorch's own operations."""

from typing import Any

from torch import Tensor, nn

from decoding.model.eager.linears import pack_linear
from decoding.model.layers.fused import replace_modules


def pack_for_cpu(model: Any) -> None:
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


def _in_weight_type(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    dtype = next(module.parameters()).dtype
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs)


def _as_float(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.float()
