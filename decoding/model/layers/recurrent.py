"""Runs transformers' recurrent layers on a packed step: each sequence's tokens with that sequence's own state."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from decoding.batch import Segment
from decoding.model.errors import UnsupportedModelError
from decoding.model.layers.fused import replace_modules

_MIXER_NAMES = ("GatedDeltaNet", "GraniteMoeHybridMambaLayer")
# Mamba's scan pads to whole chunks, and its cost grows with the square of their size. The result is the same.
_MAMBA_CHUNK_TOKENS = 16


def is_mixer(module: nn.Module) -> bool:
    return type(module).__name__.endswith(_MIXER_NAMES)


def is_recurrent(model: Any) -> bool:
    return any(map(is_mixer, model.modules()))


class RecurrentLayer(nn.Module):
    def __init__(self, mixer: Any, config: Any) -> None:
        super().__init__()
        self.mixer = mixer
        self._config = config
        if hasattr(mixer, "chunk_size"):
            mixer.chunk_size = _MAMBA_CHUNK_TOKENS

    def forward(self, hidden_states: Tensor, *, step: Any, **_: Any) -> Tensor:
        """hidden_states [1, tokens, width]. Updates each segment's recurrent state in place."""
        return self.run(hidden_states, step.segments)

    def run(self, hidden_states: Tensor, segments: list[Segment]) -> Tensor:
        outputs = []
        for segment, rows in zip(segments, hidden_states.split([len(s.token_ids) for s in segments], 1), strict=True):
            if not segment.state:
                segment.state["cache"] = DynamicCache(config=self._config)
            outputs.append(self.mixer(rows, segment.state["cache"]))
        return torch.cat(outputs, dim=1)


def wrap_mixers(model: Any) -> None:
    config = model.config.get_text_config()
    replace_modules(model, lambda module: RecurrentLayer(module, config) if is_mixer(module) else module)


@torch.inference_mode()
def state_bytes(model: Any, dtype: torch.dtype) -> int:
    """The size of one sequence's state; 0 without recurrent layers. Also checks that chunked prefill is exact."""
    layers = [module for module in model.modules() if isinstance(module, RecurrentLayer)]
    if not layers:
        return 0
    embedding = model.get_input_embeddings().weight
    x = torch.randn(1, 9, embedding.shape[1], generator=torch.Generator().manual_seed(0)).to(embedding.device, dtype)
    state: dict[str, Any] = {}
    whole = layers[0].run(x, [Segment([0] * 9, 0, [])])
    pieces = [layers[0].run(piece, [Segment([0] * piece.shape[1], 0, [], state)]) for piece in x.split([4, 1, 4], 1)]
    if (torch.cat(pieces, dim=1) - whole).norm() > 0.03 * whole.norm():
        raise UnsupportedModelError("this version of transformers cannot continue its recurrent layers; upgrade it")
    kept = state["cache"].layers[layers[0].mixer.layer_idx]
    return len(layers) * sum(t.nbytes for t in (*kept.conv_states.values(), *kept.recurrent_states.values()))
