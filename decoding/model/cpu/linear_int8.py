"""Linear layers on 8-bit weights and activations. Each run of 64 inputs has a scale of its own, in both."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from decoding.model.cpu.intrinsics import (
    add_byte_products,
    add_scaled,
    load,
    pointer,
    prefetch,
    start_integers,
    take_ticket,
)
from decoding.model.cpu.launch import helper, kernel
from decoding.model.cpu.matmul import MULTIPLY_LAYOUT, PackedLinear, Rows, in_huge_pages, multiply_panels
from decoding.model.cpu.tiles import TILE_COLUMNS

_RUN = 64
# The instruction takes one unsigned operand, so this is added to each weight.
_OFFSET = 128
_RUN_BYTES = _RUN + 8  # a run of activations, then its scale and the correction for the offset


class Int8Linear(PackedLinear):
    def lay_out(self, weight: Tensor) -> Tensor:
        """[panels, runs, 17, 32 columns] of 32-bit words: 16 with four weights each, and then the scale."""
        parts = []
        for chunk in weight.split(1024):  # to keep the fp32 copies small
            runs = chunk.float().unflatten(1, (-1, _RUN))
            scales = runs.abs().amax(-1, keepdim=True).clamp_min_(1e-30) / 127
            levels = runs.div_(scales).round_().add_(_OFFSET).to(torch.uint8)
            parts.append(torch.cat([levels.view(torch.int32), scales.view(torch.int32)], dim=-1))
        panels = torch.cat(parts).unflatten(0, (-1, TILE_COLUMNS)).permute(0, 2, 3, 1)
        return in_huge_pages(panels.shape, panels.dtype).copy_(panels)

    def multiply(self, x: Rows, output: int, output_stride: int, mode: int, scale: float = 1.0) -> bytes:
        num_runs = self.num_inputs // _RUN
        rounded = x.spare.data_ptr(), num_runs * _RUN_BYTES
        rounding = _round_rows(x.address, x.stride, x.num_rows, num_runs, *rounded)
        return rounding + _multiply(*self.arguments, *rounded, x.num_rows, output, output_stride, mode, 0, scale)


@helper
def _as_float(bf16_bits: int) -> Any:
    return np.uint32(bf16_bits << 16).view(np.float32)


@kernel("qqqqqq")
def _round_rows(block: Any) -> None:
    _, _, _, x, x_stride, num_rows, num_runs, output, stride = numba.carray(block, 9, np.int64)
    while True:
        row = take_ticket(block, 0)
        if row >= num_rows:
            break
        for run in range(num_runs):
            halves = numba.carray(pointer(x + row * x_stride + 2 * _RUN * run), _RUN, np.uint16)
            target = output + row * stride + _RUN_BYTES * run
            levels, largest, total = numba.carray(pointer(target), _RUN, np.int8), np.uint16(0), np.int32(0)
            for index in range(_RUN):  # without its sign, a float orders as its bits do, and NaN comes last
                largest = max(largest, np.uint16(halves[index] & 0x7FFF))
            step = _as_float(largest) / np.float32(127) + np.float32(1e-30)
            inverse = np.float32(1) / step
            for index in range(_RUN):
                levels[index] = np.rint(_as_float(halves[index]) * inverse)
                total = np.int32(total + levels[index])
            numba.carray(pointer(target + _RUN), 1, np.float32)[0] = step
            numba.carray(pointer(target + _RUN + 4), 1, np.int32)[0] = -_OFFSET * total


@helper
def _product(
    sums: Any, rows: int, row_stride: int, w: int, inputs: int, ahead: int, ahead_stride: int, _plain: int, _row: int
) -> Any:
    for _ in range(inputs // _RUN):
        integers = start_integers(sums, sums, rows + _RUN + 4, row_stride, load(w), load(w))
        for step in range(_RUN // 4):
            prefetch(ahead)
            prefetch(ahead + 64)
            integers = add_byte_products(integers, integers, rows + 4 * step, row_stride, load(w), load(w + 64))
            w, ahead = w + 128, ahead + ahead_stride
        prefetch(ahead)
        prefetch(ahead + 64)
        sums = add_scaled(sums, integers, rows + _RUN, row_stride, load(w), load(w + 64))
        rows, w, ahead = rows + _RUN_BYTES, w + 128, ahead + ahead_stride
    return sums


@kernel(MULTIPLY_LAYOUT)
def _multiply(block: Any) -> None:
    multiply_panels(block, _product)
