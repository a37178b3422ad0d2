"""Leaner modules for the families whose arithmetic is known.

They only save calls: one projection for query, key and value, one for gate and up, and fewer passes in norms and
rotary embeddings. Other families keep transformers' own modules.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from decoding.model.layers.attention_hook import AttentionLayer, StepAttention

# Families whose attention, MLP and norm classes compute what the fused modules below compute.
FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Granite", "GraniteMoeHybrid")


def is_builtin(module: nn.Module) -> bool:
    """Remote code often copies a class of transformers under the same name, and changes what it computes."""
    return type(module).__module__.startswith("transformers.")


class HeadNorms(NamedTuple):
    query_weight: Tensor
    key_weight: Tensor
    epsilon: float


class Operations:
    """The arithmetic between the projections, in PyTorch. The GPU has a kernel for each method."""

    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], weight, epsilon)

    def prepare_heads(
        self, heads: Tensor, num_queries: int, norms: HeadNorms | None, angles: tuple[Tensor, Tensor] | None
    ) -> None:
        """Norm and rotate in place. heads [tokens, queries + keys, head_dim]; cos and sin [1, tokens, head_dim]."""
        if norms is not None:
            query, key = heads[:, :num_queries], heads[:, num_queries:]
            query.copy_(self.norm(query, norms.query_weight, norms.epsilon))
            key.copy_(self.norm(key, norms.key_weight, norms.epsilon))
        if angles is not None:
            cos, sin = angles
            first, second = heads.chunk(2, dim=-1)
            rotated = torch.cat([-second, first], dim=-1)
            heads.mul_(cos.transpose(0, 1)).addcmul_(rotated, sin.transpose(0, 1))

    def activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return nn.functional.silu(gate).mul_(up)


class FusedNorm(nn.Module):
    def __init__(self, norm: Any, operations: Operations) -> None:
        super().__init__()
        self.weight = norm.weight
        self.epsilon = norm.variance_epsilon
        self._operations = operations

    def forward(self, x: Tensor) -> Tensor:
        return self._operations.norm(x, self.weight, self.epsilon)


class FusedAttention(nn.Module):
    def __init__(self, attention: Any, operations: Operations) -> None:
        super().__init__()
        self._operations = operations
        self.qkv_proj = _stack(attention.q_proj, attention.k_proj, attention.v_proj)
        self.o_proj = attention.o_proj
        self.q_norm = getattr(attention, "q_norm", None)
        self.k_norm = getattr(attention, "k_norm", None)
        config = attention.config
        self.head_dim = attention.head_dim
        self.num_heads, self.num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        # Qwen sets the window for each layer, and Mistral for the whole model.
        default_window = config.sliding_window if config.model_type == "mistral" else None
        window = getattr(attention, "sliding_window", default_window)
        self.layer = AttentionLayer(attention.layer_idx, attention.scaling, window)

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor] | None, step: StepAttention, **_: Any
    ) -> tuple[Tensor, None]:
        num_tokens = hidden_states.shape[1]
        heads = self.qkv_proj(hidden_states).view(num_tokens, -1, self.head_dim)
        query = heads[:, : self.num_heads]
        key_value = heads[:, self.num_heads :].unflatten(1, (2, self.num_kv_heads))
        norms = None
        if self.q_norm is not None and self.k_norm is not None:
            norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, self.q_norm.epsilon)
        self._operations.prepare_heads(heads[:, : -self.num_kv_heads], self.num_heads, norms, position_embeddings)
        return self.o_proj(step.attend(self.layer, query, key_value).reshape(1, num_tokens, -1)), None


class FusedMlp(nn.Module):
    def __init__(self, mlp: Any, operations: Operations) -> None:
        super().__init__()
        self._operations = operations
        if hasattr(mlp, "input_linear"):
            self.gate_up_proj, self.down_proj = mlp.input_linear, mlp.output_linear
        else:
            self.gate_up_proj, self.down_proj = _stack(mlp.gate_proj, mlp.up_proj), mlp.down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self._operations.activate(self.gate_up_proj(x)))


class DenseLayer(NamedTuple):
    """A decoder layer that is just norm, fused attention, norm and fused MLP, taken apart."""

    attention_norm: FusedNorm
    attention: FusedAttention
    mlp_norm: FusedNorm
    mlp: FusedMlp
    residual_scale: float  # multiplies the output of attention and MLP before it joins the residual stream


def dense_layer(layer: Any) -> DenseLayer | None:
    """None for any other module."""
    is_known = is_builtin(layer) and type(layer).__name__.removesuffix("DecoderLayer") in FAMILIES
    if not is_known or getattr(layer, "has_experts", False):
        return None
    mlp = layer.mlp if hasattr(layer, "mlp") else layer.shared_mlp
    if not isinstance(mlp, FusedMlp) or not isinstance(layer.self_attn, FusedAttention):
        return None
    scale = getattr(layer, "residual_multiplier", 1.0)
    return DenseLayer(layer.input_layernorm, layer.self_attn, layer.post_attention_layernorm, mlp, scale)


def fuse_modules(model: Any, operations: Operations, device: torch.device) -> None:
    """Each fused module moves to the device as soon as it is made, so only one exists twice at a time."""
    kinds: dict[str, Callable[[Any, Operations], nn.Module]] = {"Attention": FusedAttention, "RMSNorm": FusedNorm}
    if getattr(model.config, "hidden_act", None) == "silu":
        kinds["MLP"] = FusedMlp
    fusers = {family + kind: fuser for family in FAMILIES for kind, fuser in kinds.items()}

    def fuse(module: nn.Module) -> nn.Module:
        fuser = fusers.get(type(module).__name__)
        return module if fuser is None or not is_builtin(module) else fuser(module, operations).to(device)

    replace_modules(model, fuse)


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
