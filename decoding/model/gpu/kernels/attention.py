"""Paged attention for a ragged batch, in Triton. Its PyTorch reference is `decoding.model.eager.attention`.

The grids depend only on the step's shape, and all lengths are read from device memory, so a CUDA graph
can replay these launches for any step of that shape.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from decoding.model.gpu.host import attention_plan, shapes
from decoding.model.gpu.host.step_inputs import StepViews
from decoding.model.layers.attention_hook import AttentionLayer

_PAGE_SIZE = tl.constexpr(shapes.PAGE_SIZE)
_TILE_WORDS = tl.constexpr(attention_plan.TILE_WORDS)
_ONLY_PART = tl.constexpr(attention_plan.ONLY_PART)
_LOG2_E = tl.constexpr(math.log2(math.e))
# The running maximum before any score. Unlike -inf, it can be subtracted from itself.
_NO_PEAK = tl.constexpr(-1e30)
_NO_WINDOW = 2**30
# Hopper's matrix instructions take 64 rows at least.
_TILE_LINES = 64


def tile_tokens(group: int) -> int:
    """The query tokens in a tile, where `group` query heads share a KV head."""
    return max(_TILE_LINES // group, 1)


class TritonAttention:
    """Attention for every layer of the steps of one shape."""

    def __init__(self, pools: list[Tensor], step: StepViews[Tensor], max_parts: int) -> None:
        self._pools = pools  # for each layer [2, kv_heads, slots, head_dim]
        self._step = step
        self._max_parts = max_parts

    def attend(self, layer: AttentionLayer, query: Tensor, key_value: Tensor) -> Tensor:
        """query [tokens, heads, head_dim], key_value [tokens, 2, kv_heads, head_dim] -> like query."""
        step, max_parts = self._step, self._max_parts
        query, key_value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key_value))
        keys, values = self._pools[layer.index].unbind()
        num_kv_heads, num_slots, head_dim = keys.shape
        num_rows, num_heads, _ = query.shape
        group = num_heads // num_kv_heads
        dims = max(triton.next_power_of_2(head_dim), 16)
        sizes = {"KV_HEADS": num_kv_heads, "HEAD_DIM": head_dim, "DIMS": dims}

        # A launch of its own: a tile may read what another segment stores in this very step.
        lines = max(1024 // dims, 1)
        _store[(triton.cdiv(num_rows * num_kv_heads, lines),)](
            key_value, keys, values, step.slots, step.num_parts, *key_value.stride()[:3], num_rows, num_slots,
            LINES=lines, **sizes,
        )  # fmt: skip

        output = query.new_empty(query.shape)
        part_outputs = query.new_empty((num_rows, max_parts, num_heads, head_dim), dtype=torch.float32)
        part_totals = query.new_empty((num_rows, max_parts, num_heads), dtype=torch.float32)
        # These sizes keep a program within the 99 KiB of shared memory that consumer cards have.
        line_bytes = dims * keys.element_size()
        _attend[(len(step.tiles) // attention_plan.TILE_WORDS * num_kv_heads,)](
            query, keys, values, output, part_outputs, part_totals, step.positions, step.tiles, step.page_ids,
            *query.stride()[:2], num_slots, max_parts,
            float(layer.scale), float(layer.softcap or 0), min(layer.window or _NO_WINDOW, _NO_WINDOW),
            HAS_SOFTCAP=layer.softcap is not None,
            GROUP=group,
            LINES=max(triton.next_power_of_2(group), _TILE_LINES),
            KEYS=min(max(16384 // line_bytes, 16), 64),
            num_warps=4 if line_bytes <= 256 else 8,
            num_stages=3 if line_bytes <= 256 else 2 if line_bytes <= 512 else 1,
            **sizes,
        )  # fmt: skip

        cells = 4096 // max_parts
        _merge[(triton.cdiv(output.numel(), cells),)](
            part_outputs, part_totals, step.num_parts, output, num_rows,
            HEADS=num_heads, HEAD_DIM=head_dim, PARTS=max_parts, CELLS=cells,
        )  # fmt: skip
        return output


@triton.jit(do_not_specialize=["num_rows"])
def _store(
    key_value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    num_parts: tl.tensor,
    row_stride: tl.tensor,
    value_stride: tl.tensor,
    head_stride: tl.tensor,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Copies the new keys and values into the pool. A line is one head of one row."""
    lines = tl.program_id(0) * LINES + tl.arange(0, LINES)
    rows, heads = lines // KV_HEADS, lines % KV_HEADS
    dims = tl.arange(0, DIMS)[None, :]
    is_real = tl.load(num_parts + rows, rows < num_rows, other=0) > 0
    slot = tl.load(slots + rows, rows < num_rows, other=0)
    mask = is_real[:, None] & (dims < HEAD_DIM)
    source = key_value + (rows.to(tl.int64) * row_stride + heads * head_stride)[:, None] + dims
    key = tl.load(source, mask, other=0.0).to(tl.float32)
    value = tl.load(source + value_stride, mask, other=0.0).to(tl.float32)
    # A weight of 0 does not hide a NaN value from earlier tokens, whose pages other sequences may share.
    # So the NaN moves to the key, where the causal mask does hide it.
    is_finite = tl.abs(value) < float("inf")
    target = (heads.to(tl.int64) * num_slots + slot)[:, None] * HEAD_DIM + dims
    tl.store(keys + target, tl.where(is_finite, key, float("nan")), mask)
    tl.store(values + target, tl.where(is_finite, value, 0.0), mask)


@triton.jit(do_not_specialize=["max_parts", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    part_outputs: tl.tensor,
    part_totals: tl.tensor,
    positions: tl.tensor,
    all_tiles: tl.tensor,
    page_ids: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    num_slots: tl.tensor,
    max_parts: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    HAS_SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One tile for one KV head. A line is one of that head's query heads in one row."""
    tile = all_tiles + tl.program_id(0) // KV_HEADS * _TILE_WORDS
    kv_head = tl.program_id(0) % KV_HEADS
    num_rows = tl.load(tile + 1)
    first_row, table = tl.load(tile), page_ids + tl.load(tile + 2)
    first_key, end_key, part = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
    if num_rows == 0:
        return
    lines = tl.arange(0, LINES)
    dims = tl.arange(0, DIMS)[None, :]
    is_real = lines < num_rows * GROUP
    rows, heads = (first_row + lines // GROUP).to(tl.int64), kv_head * GROUP + lines % GROUP
    mask = is_real[:, None] & (dims < HEAD_DIM)
    query = tl.load(queries + (rows * row_stride + heads * head_stride)[:, None] + dims, mask, other=0.0)
    position = tl.load(positions + rows, is_real, other=-1)
    first_key = tl.maximum(first_key, tl.min(tl.where(is_real, position, end_key), 0) - window + 1)
    end_key = tl.minimum(end_key, tl.max(position, 0) + 1)

    # Online softmax, in base 2: `total` and `mixed` are relative to the highest score so far.
    peak = tl.full([LINES], _NO_PEAK, tl.float32)
    total = tl.zeros([LINES], tl.float32)
    mixed = tl.zeros([LINES, DIMS], tl.float32)
    for start in range(first_key, end_key, KEYS):
        key_positions = start + tl.arange(0, KEYS)
        # Slots from `end_key` on may hold anything, NaN included, and are never loaded.
        exists = key_positions < end_key
        page = tl.load(table + key_positions // _PAGE_SIZE, exists, other=0)
        slots = page * _PAGE_SIZE + key_positions % _PAGE_SIZE
        cells = (kv_head.to(tl.int64) * num_slots + slots)[:, None] * HEAD_DIM + dims
        key = tl.load(keys + cells, exists[:, None] & (dims < HEAD_DIM), other=0.0)
        value = tl.load(values + cells, exists[:, None] & (dims < HEAD_DIM), other=0.0)
        scores = _dot(query, tl.trans(key)) * scale
        if HAS_SOFTCAP:  # tanh, in a form that stays right when exp overflows
            scores = softcap - 2 * softcap / (tl.exp(scores * (2 / softcap)) + 1)
        distance = position[:, None] - key_positions[None, :]
        is_seen = exists[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(is_seen, scores * _LOG2_E, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        rescale = tl.exp2(peak - new_peak)
        total = total * rescale + tl.sum(weights, 1)
        mixed = mixed * rescale[:, None] + _dot(weights.to(value.dtype), value)
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # a part may lie wholly outside a row's window, or ahead of it
    mixed = mixed / total[:, None]
    if part == _ONLY_PART:
        tl.store(output + (rows * (KV_HEADS * GROUP) + heads)[:, None] * HEAD_DIM + dims, mixed, mask)
    else:
        part_lines = (rows * max_parts + part) * (KV_HEADS * GROUP) + heads
        tl.store(part_outputs + part_lines[:, None] * HEAD_DIM + dims, mixed, mask)
        tl.store(part_totals + part_lines, peak + tl.log2(total), is_real)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """By default, Triton would round fp32 operands to 10 bits."""
    return tl.dot(left, right, input_precision="ieee" if left.dtype == tl.float32 else None)


@triton.jit(do_not_specialize=["num_rows"])
def _merge(
    part_outputs: tl.tensor,
    part_totals: tl.tensor,
    all_num_parts: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PARTS: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """Weighs each row's parts by their log-sum-exp. Rows of one part are done already; padding becomes 0."""
    cells = tl.program_id(0) * CELLS + tl.arange(0, CELLS)
    rows, columns = cells // (HEADS * HEAD_DIM), cells % (HEADS * HEAD_DIM)
    num_parts = tl.load(all_num_parts + rows, rows < num_rows, other=1)
    parts = tl.arange(0, PARTS)[:, None]
    exists = (parts < num_parts[None, :]) & (num_parts != 1)[None, :]
    part_rows = rows[None, :] * PARTS + parts
    totals = tl.load(part_totals + part_rows * HEADS + (columns // HEAD_DIM)[None, :], exists, other=_NO_PEAK)
    outputs = tl.load(part_outputs + part_rows * (HEADS * HEAD_DIM) + columns[None, :], exists, other=0.0)
    weights = tl.exp2(totals - tl.max(totals, 0)[None, :])
    tl.store(output + cells, tl.sum(outputs * weights, 0) / tl.sum(weights, 0), num_parts != 1)
