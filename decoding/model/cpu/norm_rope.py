"""The steps between the matrix products: RMS norms, rotary embeddings, and storing keys and values."""

from typing import Any

import numba
import numpy as np

from decoding.model.cpu.intrinsics import (
    LANES,
    lane_sum,
    load,
    multiply_add,
    pointer,
    splat,
    store,
    store_bf16,
    take_ticket,
)
from decoding.model.cpu.launch import helper, kernel

PAGE_SIZE = LANES


@helper
def _inverse_rms(row: int, width: int, epsilon: float) -> Any:
    squares = splat(0.0)
    for at in range(row, row + 4 * width, 64):
        squares = multiply_add(load(at), load(at), squares)
    return splat(1 / np.sqrt(lane_sum(squares) / width + epsilon))


@kernel("qqqqqqd")
def norm(block: Any) -> None:
    """From fp32 rows without padding to bf16 rows."""
    _, _, num_parts, x, weight, num_rows, width, output, output_stride = numba.carray(block, 9, np.int64)
    epsilon = numba.carray(block, 10, np.float64)[9]
    while True:
        part = take_ticket(block, 0)
        if part >= num_parts:
            break
        for row in range(num_rows * part // num_parts, num_rows * (part + 1) // num_parts):
            source, target = x + row * width * 4, output + row * output_stride
            inverse_rms = _inverse_rms(source, width, epsilon)
            for at in range(0, width, LANES):
                store_bf16(target + 2 * at, load(source + 4 * at) * inverse_rms * load(weight + 4 * at))


@helper
def _rope(head: int, dim: int, weight: int, epsilon: float, cos: int, sin: int, output: int) -> None:
    """Norm one head if there is a weight, rotate it if there are angles, and store it as bf16."""
    if weight:
        inverse_rms = _inverse_rms(head, dim, epsilon)
        for at in range(0, 4 * dim, 64):
            store(head + at, load(head + at) * inverse_rms * load(weight + at))
    for at in range(0, 2 * dim, 64):
        first, second = load(head + at), load(head + 2 * dim + at)
        if cos:
            first, second = (
                first * load(cos + at) - second * load(sin + at),
                second * load(cos + at) + first * load(sin + at),
            )
        store_bf16(output + at // 2, first)
        store_bf16(output + dim + at // 2, second)


@kernel("qqqqqqqqqqqqqqd")
def spread_heads(block: Any) -> None:
    """From the fp32 projection [tokens, heads + 2 * kv_heads, dim] to the layouts that attention reads.

    queries [kv_heads, tokens, group, dim], keys [kv_heads, pages, dim / 2, 16, 2], values [kv_heads, pages, 8, dim, 2]
    """
    integers, epsilon = numba.carray(block, 17, np.int64), numba.carray(block, 18, np.float64)[17]
    heads, stride, num_tokens, group, num_kv_heads, dim, query_weight, key_weight, cos, sin = integers[3:13]
    slots, queries, pool, num_pages = integers[13:]
    new_slots = numba.carray(pointer(slots), num_tokens, np.int64)
    keys = numba.carray(pointer(pool), (2, num_kv_heads, num_pages, dim // 2, PAGE_SIZE), np.uint32)[0]
    values = numba.carray(pointer(pool), (2, num_kv_heads, num_pages, PAGE_SIZE // 2, dim, 2), np.uint16)[1]
    while True:
        kv_head = take_ticket(block, 0)
        if kv_head >= num_kv_heads:
            break
        for token in range(num_tokens):
            row, own_cos, own_sin = heads + token * stride, cos and cos + 4 * token * dim, sin + 4 * token * dim
            for member in range(group):
                output = queries + 2 * dim * ((kv_head * num_tokens + token) * group + member)
                _rope(row + 4 * dim * (kv_head * group + member), dim, query_weight, epsilon, own_cos, own_sin, output)
            # The first query has been copied out, so its memory is scratch space for the bf16 key, then the value.
            spare, key = row + 4 * dim * kv_head * group, row + 4 * dim * (num_kv_heads * group + kv_head)
            page, place = divmod(new_slots[token], PAGE_SIZE)
            _rope(key, dim, key_weight, epsilon, own_cos, own_sin, spare)
            for index, pair in enumerate(numba.carray(pointer(spare), dim // 2, np.uint32)):
                keys[kv_head, page, index, place] = pair
            if place == 0:  # clear a new page: a stale NaN times a weight of 0 is still NaN
                values[kv_head, page] = 0
            _rope(key + 4 * dim * num_kv_heads, dim, 0, epsilon, 0, 0, spare)
            for index, value in enumerate(numba.carray(pointer(spare), dim, np.uint16)):
                values[kv_head, page, place // 2, index, place % 2] = value
