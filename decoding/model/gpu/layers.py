"""Readies a model's modules for the GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from decoding.model.gpu.kernels.operations import TritonOperations
from decoding.model.layers.fused import DenseLayer, dense_layer, fuse_modules, replace_modules


def prepare_for_gpu(model: Any, device: torch.device) -> None:
    # Hopper and Blackwell multiply all experts in one kernel. For few tokens, transformers would rather copy the
    # experts' weights, to save launches that cost nothing in a graph.
    if (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device)[0] in (9, 10)
        and model.dtype == torch.bfloat16
    ):
        _group_experts(model)
    fuse_modules(model, TritonOperations(), device)
    replace_modules(model, _fuse_layer)
    model.to(device)


class FusedLayer(nn.Module):
    """A decoder layer whose two output projections add into the residual stream as they multiply."""

    def __init__(self, layer: DenseLayer) -> None:
        super().__init__()
        self.attention_norm, self.attention, self.mlp_norm, self.mlp, self._scale = layer
        self.attention_output, self.attention.o_proj = self.attention.o_proj, nn.Identity()
        self.mlp_output, self.mlp.down_proj = self.mlp.down_proj, nn.Identity()

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:
        """hidden_states [1, tokens, width], changed in place."""
        mixed, _ = self.attention(self.attention_norm(hidden_states), **options)
        hidden_states[0].addmm_(mixed[0], self.attention_output.weight.T, alpha=self._scale)
        gated = self.mlp(self.mlp_norm(hidden_states))
        hidden_states[0].addmm_(gated[0], self.mlp_output.weight.T, alpha=self._scale)
        return hidden_states


def _group_experts(model: Any) -> None:
    if model.config.get_text_config()._experts_implementation == "auto":
        model.set_experts_implementation("grouped_mm")


def _fuse_layer(layer: Any) -> nn.Module:
    if (dense := dense_layer(layer)) is None:
        return layer
    are_plain = all(type(p) is nn.Linear and p.bias is None for p in (dense.attention.o_proj, dense.mlp.down_proj))
    return FusedLayer(dense) if are_plain else layer
