"""Paged attention for a ragged batch, in PyTorch.

Copying a sequence's pages together at every step would cost as much as attention itself. So long runs of
adjacent pages are read where they lie, only the rest is gathered, and the parts are merged by log-sum-exp.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decoding.batch import Segment
from decoding.model.layers.attention_hook import AttentionLayer
from decoding.model.layers.kv_cache import find_slots

# A shorter run is cheaper to gather than to give a kernel call of its own.
_MIN_RUN_TOKENS = 96
# Where no fused kernel fits, all scores of a run are in memory at once.
_MAX_RUN_TOKENS = 8192


class _Run(NamedTuple):
    first_slot: int
    num_slots: int


@dataclass(slots=True)
class _ReadPlan:
    """The slots of the KV cache that one segment attends to."""

    runs: list[_Run]  # adjacent slots that every query sees, so they need no mask
    rest: Tensor | _Run  # [keys]: the other slots, which end with the segment's own
    bias: Tensor | None  # [queries * group, keys]: -inf where a query must not see a key of `rest`


class PagedAttention:
    """One step's attention, for every layer."""

    def __init__(self, pools: dict[int, Tensor], page_size: int, segments: list[Segment]) -> None:
        self._pools = pools  # for each layer [2, kv_heads, slots, head_dim]
        self.segments = segments
        self._slots = [_slots(segment, page_size) for segment in segments]
        new_slots = np.concatenate([slots[s.start :] for s, slots in zip(segments, self._slots, strict=True)])
        self._new_slots = torch.from_numpy(new_slots).to(next(iter(pools.values())).device)
        self._reads: dict[tuple[int | None, int], list[_ReadPlan]] = {}

    def attend(self, layer: AttentionLayer, query: Tensor, key_value: Tensor) -> Tensor:
        """query [tokens, heads, head_dim], key_value [tokens, 2, kv_heads, head_dim] -> like query."""
        pool = self._pools[layer.index]
        pool.index_copy_(2, self._new_slots, key_value.permute(1, 2, 0, 3))
        num_tokens, num_heads, head_dim = query.shape
        num_kv_heads = pool.shape[1]
        group = num_heads // num_kv_heads
        # The heads that share a KV head become extra query rows, so that its keys are read once.
        folded = query.unflatten(1, (num_kv_heads, group)).transpose(0, 1).reshape(1, num_kv_heads, -1, head_dim)
        queries = folded.split([len(segment.token_ids) * group for segment in self.segments], dim=2)
        outputs = []
        for rows, reads in zip(queries, self._plan(layer.window, group), strict=True):
            rest = pool.narrow(2, *reads.rest) if isinstance(reads.rest, _Run) else pool.index_select(2, reads.rest)
            output, total = _attend_block(layer, rows, rest, reads.bias)
            for run in reads.runs:
                part, part_total = _attend_block(layer, rows, pool.narrow(2, *run), None)
                output.lerp_(part, (part_total - total).sigmoid_().unsqueeze(-1).to(output.dtype))
                if run is not reads.runs[-1]:
                    total = torch.logaddexp(total, part_total)
            outputs.append(output)
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)
        return output.view(num_kv_heads, num_tokens, group, head_dim).transpose(0, 1).reshape(query.shape)

    def _plan(self, window: int | None, group: int) -> list[_ReadPlan]:
        if (window, group) not in self._reads:
            self._reads[window, group] = [
                _plan_reads(slots, segment.start, window or len(slots), group, self._new_slots.device)
                for segment, slots in zip(self.segments, self._slots, strict=True)
            ]
        return self._reads[window, group]


def _slots(segment: Segment, page_size: int) -> NDArray[np.int64]:
    """The pool slot of each position, up to the segment's end."""
    return find_slots(np.array(segment.page_ids), np.arange(segment.start + len(segment.token_ids)), page_size)


def _plan_reads(slots: NDArray[np.int64], start: int, window: int, group: int, device: torch.device) -> _ReadPlan:
    stop = len(slots)
    is_rest = np.arange(stop) > start - window
    first_common = min(max(stop - window, 0), start)
    breaks = np.flatnonzero(np.diff(slots[first_common:start]) != 1) + first_common + 1
    edges = np.concatenate([[first_common], breaks, [start]])
    runs = []
    for index in np.flatnonzero(np.diff(edges) >= _MIN_RUN_TOKENS):
        low, high = edges[index : index + 2].tolist()
        runs += [_Run(int(slots[at]), min(high - at, _MAX_RUN_TOKENS)) for at in range(low, high, _MAX_RUN_TOKENS)]
        is_rest[low:high] = False
    positions = np.flatnonzero(is_rest)
    bias = None
    if stop - start > 1:
        distance = np.arange(start, stop)[:, None] - positions
        hidden = np.where((distance < 0) | (distance >= window), np.float32(-np.inf), np.float32(0))
        bias = torch.from_numpy(hidden.repeat(group, axis=0)).to(device)
    rest = slots[positions]
    if (np.diff(rest) == 1).all():
        return _ReadPlan(runs, _Run(int(rest[0]), len(rest)), bias)
    return _ReadPlan(runs, torch.from_numpy(rest).to(device), bias)


def _attend_block(
    layer: AttentionLayer, query: Tensor, key_value: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output [1, kv_heads, rows, head_dim] and the scores' log-sum-exp [1, kv_heads, rows]."""
    key, value = key_value.chunk(2)
    if query.is_cpu and layer.softcap is None:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias, scale=layer.scale)
    scores = query.float() @ key.float().mT * layer.scale
    if layer.softcap is not None:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    if bias is not None:
        scores += bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)
