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
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' calling convention: [1, heads, tokens, head_dim] in, [1, tokens, heads, head_dim] out."""
    # transformers builds no mask for us, so any mask here is a bias of the model's own.
    has_extras = attention_mask is not None or options.get("s_aux") is not None
    if "step" not in options or has_extras or key.shape != value.shape:
        raise UnsupportedModelError(f"{type(module).__name__} is a kind of attention that is not supported")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    layer = AttentionLayer(module.layer_idx, scale, window, options.get("softcap"))
    key_value = torch.cat([key, value]).permute(2, 0, 1, 3)
    return options["step"].attend(layer, query[0].transpose(0, 1), key_value).contiguous()[None], None


def _configured_window(attention: Any) -> int | None:
    """For an attention module that leaves its sliding window to the mask."""
    config = attention.config
    if not hasattr(type(config), "sliding_window"):  # a stray key in config.json has no effect
        return None
    kinds = getattr(config, "layer_types", None)
    return config.sliding_window if not kinds or kinds[attention.layer_idx] == "sliding_attention" else None


AttentionInterface.register(ATTENTION_NAME, _attention)


@torch.inference_mode()
def forward(model: Any, step: StepAttention, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """Run all tokens packed as one row. Returns the logits of `rows`: [rows, the model's logit width]."""
    return model(
        input_ids=token_ids[None], position_ids=positions[None], logits_to_keep=rows, use_cache=False, step=step
    ).logits[0]
