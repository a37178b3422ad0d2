"""Paged attention. A tile's rows are queries that share a KV head: neighbouring heads and tokens."""

from typing import Any

import numba
import numpy as np

from decoding.model.cpu.intrinsics import (
    lane_max,
    lane_sum,
    load,
    maximum,
    pointer,
    splat,
    store,
    store_bf16,
    take_ticket,
)
from decoding.model.cpu.launch import helper, kernel
from decoding.model.cpu.norm_rope import PAGE_SIZE
from decoding.model.cpu.tiles import LOG2_E, TILE_COLUMNS, TILE_ROWS, accumulate, exp2, full_tile, short_tile


@helper
def _score(zeros: Any, queries: int, dim: int, keys: int, values: int, pages: Any, scores: int, stride: int) -> None:
    """Queries times keys, two pages at a time. The values are prefetched meanwhile."""
    for index in range(0, len(pages), 2):
        left, right = pages[index] * 32 * dim, pages[min(index + 1, len(pages) - 1)] * 32 * dim
        tile = accumulate(zeros, queries, 2 * dim, keys + left, keys + right, 64, dim // 2, values + left, 128)
        for row in range(len(zeros) // 2):
            store(scores + row * stride + 64 * index, tile[2 * row])
            store(scores + row * stride + 64 * index + 64, tile[2 * row + 1])


@helper
def _softmax(scores: int, num_keys: int, first_seen: int, last_seen: int, scale: float) -> None:
    """Turns one row's fp32 scores into unnormalised bf16 weights in place. Their sum is stored after the scores."""
    row = numba.carray(pointer(scores), num_keys + 1, np.float32)
    row[:first_seen] = -np.inf
    row[last_seen + 1 : num_keys] = -np.inf
    best, total = splat(-np.inf), splat(0.0)
    for at in range(0, 4 * num_keys, 64):
        best = maximum(best, load(scores + at))
    best = splat(lane_max(best))
    for at in range(0, 4 * num_keys, 64):
        weights = exp2((load(scores + at) - best) * splat(scale * LOG2_E))
        total = total + weights
        store_bf16(scores + at // 2, weights)
    row[num_keys] = lane_sum(total)


@helper
def _sum_values(tile: Any, weights: int, stride: int, values: int, dim: int, pages: Any) -> Any:
    """Weights times values, for 32 of the output's dimensions."""
    for index in range(len(pages)):
        at = values + pages[index] * 32 * dim
        tile = accumulate(
            tile, weights + 32 * index, stride, at, at + 64, 4 * dim, PAGE_SIZE // 2, at + 64 * dim, 4 * dim
        )
    return tile


@kernel("qqqqqqqqqqqqqqqd")
def attend(block: Any) -> None:
    """tiles [tiles, 4]: first row, number of rows, the first row's place among its sequence's, start in `tables`.

    Layouts are those of `spread_heads`. The output is bf16 [tokens, heads * dim]; scratch is [threads, 8, stride].
    """
    integers, scale = numba.carray(block, 18, np.int64), numba.carray(block, 19, np.float64)[18]
    queries, num_rows, group, num_kv_heads, dim, window, pool, num_pages = integers[3:11]
    tiles, num_tiles, tables, scratch, stride, output, output_stride = integers[11:]
    scores = scratch + take_ticket(block, 0) * TILE_ROWS * stride
    # Head by head, so that pages which sequences share stay in the processor's cache.
    while True:
        ticket = take_ticket(block, 1)
        if ticket >= num_kv_heads * num_tiles:
            break
        kv_head, index = divmod(ticket, num_tiles)
        first_row, count, place, table = numba.carray(pointer(tiles + 32 * index), 4, np.int64)
        first_page, last_page = (
            max(place // group - window + 1, 0) // PAGE_SIZE,
            (place + count - 1) // group // PAGE_SIZE,
        )
        pages = numba.carray(pointer(tables + 4 * (table + first_page)), last_page + 1 - first_page, np.int32)
        keys, values = pool + kv_head * num_pages * 32 * dim, pool + (num_kv_heads + kv_head) * num_pages * 32 * dim
        rows, num_keys = queries + 2 * dim * (kv_head * num_rows + first_row), len(pages) * PAGE_SIZE
        if count > TILE_ROWS // 2:
            _score(full_tile(), rows, dim, keys, values, pages, scores, stride)
        else:
            _score(short_tile(), rows, dim, keys, values, pages, scores, stride)
        for row in range(count):
            position = (place + row) // group - first_page * PAGE_SIZE
            _softmax(scores + row * stride, num_keys, max(position - window + 1, 0), position, scale)
        for column in range(0, dim, TILE_COLUMNS):
            if count > TILE_ROWS // 2:
                sums = _sum_values(full_tile(), scores, stride, values + 4 * column, dim, pages)
            else:
                sums = _sum_values(short_tile(), scores, stride, values + 4 * column, dim, pages) + short_tile()
            for row in range(count):
                token, member = divmod(first_row + row, group)
                total = splat(numba.carray(pointer(scores + row * stride), num_keys + 1, np.float32)[num_keys])
                at = output + token * output_stride + 2 * ((kv_head * group + member) * dim + column)
                store_bf16(at, sums[2 * row] / total)
                store_bf16(at + 32, sums[2 * row + 1] / total)
