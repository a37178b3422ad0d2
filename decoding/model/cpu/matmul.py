"""Linear layers with a fused epilogue: the residual or the activation is applied while sums are in registers."""

import contextlib
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn

from decoding.model.cpu.intrinsics import LANES, load, multiply_add, splat, store, store_bf16, take_ticket
from decoding.model.cpu.launch import helper, run
from decoding.model.cpu.tiles import LOG2_E, TILE_COLUMNS, TILE_ROWS, exp2, full_tile, short_tile

# The epilogues: a sum is stored as fp32, added to fp32 after scaling, or stored as bf16 silu(gate) * up.
STORE, ADD, GATE = range(3)
MULTIPLY_LAYOUT = "qqqqqqqqqqqqd"
_PREFETCH_BYTES = 8192


class Rows:
    """A matrix for kernels. It is padded to whole tiles, and so that rows do not share cache sets."""

    def __init__(self, num_rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> None:
        self._padded = torch.empty(num_rows + TILE_ROWS, width + 32, dtype=dtype)
        self.values = self._padded[:num_rows, :width]
        self.num_rows = num_rows
        self.address = self._padded.data_ptr()
        self.stride = self._padded.stride(0) * dtype.itemsize

    @cached_property
    def spare(self) -> Tensor:
        """A second buffer of the same size, for the quantized values."""
        return torch.empty_like(self._padded)

    @cached_property
    def plain_panels(self) -> Tensor:
        """For each thread, room for one panel of bf16 weights that these rows are multiplied with."""
        return torch.empty(torch.get_num_threads(), self.values.shape[1], TILE_COLUMNS, dtype=torch.bfloat16)


class PackedLinear(nn.Module, ABC):
    """Weights lie in panels of 32 columns, in the order in which they are read."""

    def __init__(self, linear: nn.Linear, is_gated: bool = False) -> None:
        super().__init__()
        self.width, self.num_inputs = linear.weight.shape
        weight = linear.weight
        bias = torch.zeros(self.width) if linear.bias is None else linear.bias.float()
        if is_gated:  # each panel gets 16 gates and their 16 values
            weight, bias = (x.unflatten(0, (2, -1, LANES)).transpose(0, 1).flatten(0, 2) for x in (weight, bias))
        if num_missing := -self.width % TILE_COLUMNS:
            weight, bias = nn.functional.pad(weight, (0, 0, 0, num_missing)), nn.functional.pad(bias, (0, num_missing))
        self.weight, self._bias = self.lay_out(weight.contiguous()), bias.contiguous()
        panels = self.weight.data_ptr(), len(self.weight), self.weight[0].nbytes
        self.arguments = *panels, self._bias.data_ptr(), self.num_inputs

    @abstractmethod
    def lay_out(self, weight: Tensor) -> Tensor:
        """bf16 [outputs, inputs] -> [panels, ...]"""

    @abstractmethod
    def multiply(self, x: Rows, output: int, output_stride: int, mode: int, scale: float = 1.0) -> bytes: ...

    def forward(self, x: Tensor) -> Tensor:
        """x [1, rows, inputs] -> fp32 [1, rows, outputs]"""
        rows = Rows(*x.shape[1:])
        rows.values.copy_(x[0])
        output = torch.empty(1, rows.num_rows, len(self._bias))
        run([self.multiply(rows, output.data_ptr(), 4 * len(self._bias), STORE)])
        return output[..., : self.width]


def in_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Linux may be built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@helper
def _finish(tile: Any, num_rows: int, bias: int, output: int, output_stride: int, mode: int, scale: float) -> None:
    for row in range(num_rows):
        left, right, at = tile[2 * row] + load(bias), tile[2 * row + 1] + load(bias + 64), output + row * output_stride
        if mode == GATE:
            store_bf16(at, left / (splat(1.0) + exp2(left * splat(-LOG2_E))) * right)
        else:
            store(at, multiply_add(left, splat(scale), load(at)) if mode == ADD else left)
            store(at + 64, multiply_add(right, splat(scale), load(at + 64)) if mode == ADD else right)


@numba.njit(error_model="numpy", inline="always")
def multiply_panels(block: Any, product: Any) -> None:
    """`product(zeros, rows, row_stride, panel, inputs, ahead, ahead_stride, plain_panel, row)` gives a tile's sums.

    For every 128 bytes of the panel, it fetches `ahead_stride` bytes from `ahead` on.
    """
    integers, scale = numba.carray(block, 15, np.int64), numba.carray(block, 16, np.float64)[15]
    num_parts, weight, num_panels, panel_bytes, bias, inputs = integers[2:8]
    x, x_stride, num_rows, output, output_stride, mode, plain_panels = integers[8:]
    plain = plain_panels + take_ticket(block, 1) * inputs * 2 * TILE_COLUMNS if plain_panels else 0
    num_tiles = -(-num_rows // TILE_ROWS)
    # While a panel's tiles are computed, the next panel is prefetched at an even pace.
    ahead_stride, lead = -(-128 // num_tiles), _PREFETCH_BYTES if num_tiles == 1 else panel_bytes
    while True:
        part = take_ticket(block, 0)
        if part >= num_parts:
            break
        last = num_panels * (part + 1) // num_parts - 1
        for panel in range(num_panels * part // num_parts, last + 1):
            w, b = weight + panel * panel_bytes, bias + panel * 128
            ahead = w if panel == last and num_tiles > 1 else w + lead
            for row in range(0, num_rows, TILE_ROWS):
                rows, count = x + row * x_stride, min(num_rows - row, TILE_ROWS)
                at = output + row * output_stride + panel * (32 if mode == GATE else 128)
                if count > TILE_ROWS // 2:
                    full = product(full_tile(), rows, x_stride, w, inputs, ahead, ahead_stride, plain, row)
                    _finish(full, count, b, at, output_stride, mode, scale)
                else:
                    short = product(short_tile(), rows, x_stride, w, inputs, ahead, ahead_stride, plain, row)
                    _finish(short, count, b, at, output_stride, mode, scale)
                ahead += panel_bytes // 128 * ahead_stride
