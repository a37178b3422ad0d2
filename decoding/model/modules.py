"""Puts our attention into transformers' models, and leaner modules where their arithmetic is known.

Any architecture runs through `AttentionInterface`. The fused modules only save calls: one projection for
query, key and value, one for gate and up, and fewer passes in norms and rotary embeddings.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from decoding.model.attention import AttentionLayer

ATTENTION_NAME = "tooljig"

# Families whose attention, MLP and norm classes compute what the fused modules below compute.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid")


class UnsupportedModelError(Exception):
    """The engine cannot run this model correctly."""


class StepAttention(Protocol):
    """Reaches the attention layers as the model's keyword argument `step`."""

    def attend(self, layer: AttentionLayer, query: Tensor, key_value: Tensor) -> Tensor:
        """query [tokens, heads, head_dim], key_value [tokens, 2, kv_heads, head_dim] -> like query."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' calling convention: [1, heads, tokens, head_dim] in, [1, tokens, heads, head_dim] out."""
    if "step" not in options or options.get("s_aux") is not None or key.shape != value.shape:
        raise UnsupportedModelError(f"{type(module).__name__} is a kind of attention that is not supported")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    layer = AttentionLayer(module.layer_idx, scale, options.get("sliding_window"), options.get("softcap"))
    key_value = torch.cat([key, value]).permute(2, 0, 1, 3)
    return options["step"].attend(layer, query[0].transpose(0, 1), key_value)[None], None


AttentionInterface.register(ATTENTION_NAME, _attention)


class FusedNorm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight = norm.weight
        self._epsilon = norm.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], self.weight, self._epsilon)


class FusedAttention(nn.Module):
    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv_proj = _stack(attention.q_proj, attention.k_proj, attention.v_proj)
        self.o_proj = attention.o_proj
        self.q_norm = getattr(attention, "q_norm", None)
        self.k_norm = getattr(attention, "k_norm", None)
        config = attention.config
        self._head_dim = attention.head_dim
        self._num_heads, self._num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        # Qwen sets the window for each layer, and Mistral for the whole model.
        default_window = config.sliding_window if config.model_type == "mistral" else None
        window = getattr(attention, "sliding_window", default_window)
        self._layer = AttentionLayer(attention.layer_idx, attention.scaling, window)

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor] | None, step: StepAttention, **_: Any
    ) -> tuple[Tensor, None]:
        num_tokens = hidden_states.shape[1]
        heads = self.qkv_proj(hidden_states).view(num_tokens, -1, self._head_dim)
        query = heads[:, : self._num_heads]
        key_value = heads[:, self._num_heads :].unflatten(1, (2, self._num_kv_heads))
        if self.q_norm is not None and self.k_norm is not None:
            query.copy_(self.q_norm(query))
            key_value[:, 0] = self.k_norm(key_value[:, 0])
        if position_embeddings is not None:
            _rotate(heads[:, : -self._num_kv_heads], *position_embeddings)
        return self.o_proj(step.attend(self._layer, query, key_value).view(1, num_tokens, -1)), None


class FusedMlp(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        if hasattr(mlp, "input_linear"):
            self.gate_up_proj, self.down_proj = mlp.input_linear, mlp.output_linear
        else:
            self.gate_up_proj, self.down_proj = _stack(mlp.gate_proj, mlp.up_proj), mlp.down_proj

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        return self.down_proj(nn.functional.silu(gate).mul_(up))


def fuse_modules(model: Any) -> None:
    kinds: dict[str, Callable[[nn.Module], nn.Module]] = {"Attention": FusedAttention, "RMSNorm": FusedNorm}
    if getattr(model.config, "hidden_act", None) == "silu":
        kinds["MLP"] = FusedMlp
    fusers = {family + kind: fuser for family in _FAMILIES for kind, fuser in kinds.items()}
    replace_modules(model, lambda module: fusers.get(type(module).__name__, lambda same: same)(module))


def replace_modules(parent: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    """Replace modules one at a time, leaves first, so that old and new weights are never all alive."""
    for name in [name for name, _ in parent.named_children()]:
        replace_modules(getattr(parent, name), replace)
        setattr(parent, name, replace(getattr(parent, name)))


def _stack(*linears: nn.Linear) -> nn.Linear:
    weight = torch.cat([linear.weight for linear in linears])
    stacked = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    stacked.weight = nn.Parameter(weight, requires_grad=False)
    if linears[0].bias is not None:
        stacked.bias = nn.Parameter(torch.cat([linear.bias for linear in linears]), requires_grad=False)
    return stacked


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotary embedding, in place. heads [tokens, heads, head_dim]; cos and sin [1, tokens, head_dim]."""
    first, second = heads.chunk(2, dim=-1)
    turned = torch.cat([-second, first], dim=-1)
    heads.mul_(cos.transpose(0, 1)).addcmul_(turned, sin.transpose(0, 1))
