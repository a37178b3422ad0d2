"""Which of a model's modules are kept, and which kinds of layer are refused."""

from typing import Any

from torch import nn

from decoding.model.errors import UnsupportedModelError
from decoding.model.layers.attention_hook import ATTENTION_LAYER_TYPES
from decoding.model.layers.recurrent import is_mixer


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
