"""Compares our forward pass with transformers' own, on a miniature of the model.

An architecture can use the attention interface and still give wrong logits here, with no error: it may keep a
window in its mask, count positions from the start of the batch, or attend twice in one layer.
"""

import copy
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from decoding.batch import Segment
from decoding.model.eager.runner import EagerRunner
from decoding.model.errors import UnsupportedModelError
from decoding.model.layers.attention_hook import ATTENTION_NAME
from decoding.model.layers.fused import is_builtin
from decoding.model.miniature import VOCAB_SIZE, damp_layers

# The test suite compares these, so their start is spared the time.
VERIFIED_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "granite", "granitemoehybrid"),
    *("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)
# Relative to the size of a token's logits. Rounding errors are about a hundredth of this.
_TOLERANCE = 2e-4
_PREFIX_TOKENS = 3 * EagerRunner.page_size
_POOL_BYTES = 2**30  # only the pages in use take memory


def is_verified(model: Any) -> bool:
    return is_builtin(model) and model.config.model_type in VERIFIED_TYPES


def check_parity(miniature: Any, dtype: torch.dtype, prepare: Callable[[Any], None]) -> None:
    """`prepare` readies a model for the eager runner, and `dtype` is the one that the real model will have."""
    rng = random.Random(0)
    prefix, *tails = (rng.choices(range(3, VOCAB_SIZE - 1), k=length) for length in (_PREFIX_TOKENS, 10, 7))
    damp_layers(miniature)
    miniature.config._attn_implementation = "eager"  # the public setter warns of each tower that was removed
    with torch.inference_mode():
        first, second = (miniature(input_ids=torch.tensor([prefix + tail])).logits[0] for tail in tails)
    expected = torch.cat([first, second[_PREFIX_TOKENS:]])

    def our_logits(model: Any) -> Tensor:
        model.config._attn_implementation = ATTENTION_NAME
        prepare(model)
        return _run_steps(EagerRunner(model, VOCAB_SIZE, _POOL_BYTES), prefix, *tails)

    error = ((our_logits(copy.deepcopy(miniature)) - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    if not error < _TOLERANCE:
        raise UnsupportedModelError(f"its logits are off by {error:.2%} of their size")
    if dtype != torch.float32:  # too coarse to compare, but modules may refuse our mix of types
        our_logits(miniature.to(dtype))


def _run_steps(runner: EagerRunner, prefix: list[int], first: list[int], second: list[int]) -> Tensor:
    """The logits of the three lists. Two sequences share the prefix's pages, and go on in chunks, in one batch."""
    start, state = len(prefix), dict[str, Any]()
    first_pages, second_pages = [0, 1, 2, 3, 5, 7], [0, 1, 2, 6, 4]
    # Rows in reverse, as some models ignore `logits_to_keep` and return every row in order.
    of_prefix = runner.compute_logits([Segment(prefix, 0, first_pages, state)], range(start)[::-1]).flip(0)
    second_state = copy.deepcopy(state)
    chunks = []
    for low, high in [(0, 1), (1, len(first))]:
        segments = [
            Segment(first[low:high], start + low, first_pages, state),
            Segment(second[low:high], start + low, second_pages, second_state),
        ]
        lengths = [len(segment.token_ids) for segment in segments]
        chunks.append(runner.compute_logits(segments, range(sum(lengths))).split(lengths))
    of_first, of_second = zip(*chunks, strict=True)
    return torch.cat([of_prefix, *of_first, *of_second])
