"""The inner loop of all products: 4 or 8 rows times 32 columns, from pairs of bf16 values, summed in fp32."""

from typing import Any

from decoding.model.cpu.intrinsics import (
    add_products,
    load,
    maximum,
    multiply_add,
    prefetch,
    rounded,
    splat,
    times_power_of_2,
)
from decoding.model.cpu.launch import helper

TILE_ROWS, TILE_COLUMNS = 8, 32
LOG2_E = 1.4426950408889634


@helper
def short_tile() -> Any:
    zero = splat(0.0)
    return zero, zero, zero, zero, zero, zero, zero, zero


@helper
def full_tile() -> Any:
    return short_tile() + short_tile()


@helper
def accumulate(
    tile: Any, rows: int, row_stride: int, left: int, right: int, stride: int, depth: int, ahead: int, ahead_stride: int
) -> Any:
    """`left` and `right` are [depth, 16 columns] of pairs. Meanwhile, memory from `ahead` on is fetched."""
    for step in range(depth):
        prefetch(ahead + step * ahead_stride)
        prefetch(ahead + step * ahead_stride + 64)
        tile = add_products(
            tile, tile, rows + 4 * step, row_stride, load(left + step * stride), load(right + step * stride)
        )
    return tile


@helper
def exp2(x: Any) -> Any:
    """To within 4e-6 of the value, and exactly 0 for minus infinity."""
    x = maximum(x, splat(-200.0))
    whole = rounded(x)
    rest = x - whole
    series = splat(0.0013333558)
    for coefficient in (0.0096181291, 0.0555041087, 0.2402265070, 0.6931471806, 1.0):
        series = multiply_add(series, rest, splat(coefficient))
    return times_power_of_2(series, whole)
