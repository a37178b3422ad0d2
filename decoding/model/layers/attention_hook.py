"""Routes the attention of any transformers model to ours, through `AttentionInterface`."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from decoding.model.errors import UnsupportedModelError

ATTENTION_NAME = "tooljig"
ATTENTION_LAYER_TYPES = ("attention", "full_attention", "sliding_attention")


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """What one layer's attention does, apart from its tensors."""

    index: int
    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None


class StepAttention(Protocol):
    """One step's attention over the KV cache. The model hands it to each layer as the keyword argument `step`."""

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


@torch.inference_mode()
def forward(model: Any, step: StepAttention, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """Run all tokens packed as one row. Returns the logits of `rows`: [rows, the model's logit width]."""
    return model(
        input_ids=token_ids[None], position_ids=positions[None], logits_to_keep=rows, use_cache=False, step=step
    ).logits[0]
