"""The paged KV cache: each layer's shape, how many pages fit in the pool, and where a position is stored."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decoding.batch import Segment
from decoding.model.errors import UnsupportedModelError
from decoding.model.layers.attention_hook import ATTENTION_LAYER_TYPES, AttentionLayer, forward


class LayerShape(NamedTuple):
    """The sizes of an attention layer, as seen in a forward pass."""

    layer: AttentionLayer
    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype

    def new_pool(self, num_slots: int, device: torch.device) -> Tensor:
        """This layer's KV cache. It is not zeroed, so the operating system only allocates the pages that get used."""
        return torch.empty(2, self.num_kv_heads, num_slots, self.head_dim, dtype=self.dtype, device=device)


def token_bytes(layers: list[LayerShape]) -> int:
    """The size of one token's keys and values, in all layers."""
    return sum(2 * layer.num_kv_heads * layer.head_dim * layer.dtype.itemsize for layer in layers)


def least_token_bytes(outline: Any) -> int:
    """A lower bound on `token_bytes`, for a model without weights, which cannot be probed."""
    weights = outline.get_decoder().named_parameters()
    return sum(len(w) * w.element_size() for name, w in weights if name.endswith((".k_proj.weight", ".v_proj.weight")))


def count_pages(pool_bytes: int, layers: list[LayerShape], page_size: int) -> int:
    return pool_bytes // (page_size * token_bytes(layers))


def find_slots(page_ids: NDArray[np.integer], positions: NDArray[np.integer], page_size: int) -> NDArray[np.int64]:
    """The pool slot of each position. Where page tables lie end to end, positions count from the first one's start."""
    pages, offsets = np.divmod(positions, page_size)
    return page_ids[pages].astype(np.int64) * page_size + offsets


class _Probe:
    """Replaces attention for one forward pass, to record each layer's shape."""

    def __init__(self) -> None:
        self.shapes: dict[int, LayerShape] = {}
        self.segments = [Segment([0], 0, [])]  # for recurrent layers

    def attend(self, layer: AttentionLayer, query: Tensor, key_value: Tensor) -> Tensor:
        _, _, num_kv_heads, head_dim = key_value.shape
        self.shapes[layer.index] = LayerShape(layer, query.shape[1], num_kv_heads, head_dim, key_value.dtype)
        return query.new_zeros(query.shape)


def probe_layers(model: Any) -> list[LayerShape]:
    probe = _Probe()
    zero = torch.zeros(1, dtype=torch.int64, device=model.get_input_embeddings().weight.device)
    forward(model, probe, zero, zero, zero)
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    if not probe.shapes or sorted(probe.shapes) != [i for i, kind in enumerate(kinds) if kind in ATTENTION_LAYER_TYPES]:
        raise UnsupportedModelError(f"{type(model).__name__} does not use transformers' attention interface")
    return [probe.shapes[index] for index in sorted(probe.shapes)]
