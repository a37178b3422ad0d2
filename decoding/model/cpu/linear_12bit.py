"""Linear layers that compress each bf16 weight to 12 bits without loss, as short steps are bound by memory.

A weight's high byte holds its sign and most of its exponent, and nearly always has one of 16 values.
So a panel is a header, and then a block for every four inputs:

    header  the 16 high bytes, four times over; in the next cache line, the address of the panel's exceptions
    block   the low bytes of two inputs, those of the next two, and all their 4-bit codes: 64 bytes each

An exception is a weight with any other high byte, listed as `256 * its index in the panel + that byte`.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn

from decoding.model.cpu.intrinsics import (
    add_products,
    join_bytes,
    load,
    look_up,
    pointer,
    prefetch,
    store,
    take_ticket,
    with_byte,
)
from decoding.model.cpu.launch import helper, kernel, run
from decoding.model.cpu.matmul import MULTIPLY_LAYOUT, PackedLinear, Rows, in_huge_pages, multiply_panels
from decoding.model.cpu.tiles import TILE_COLUMNS, TILE_ROWS, accumulate, short_tile

_HEADER_BYTES, _BLOCK_BYTES, _BLOCK_WEIGHTS = 128, 192, 128
_NUM_CODES = 16
_END = 2**31 - 1  # of a panel's exceptions


class CompactLinear(PackedLinear):
    def lay_out(self, weight: Tensor) -> Tensor:
        num_panels, num_inputs = len(weight) // TILE_COLUMNS, weight.shape[1]
        panels = in_huge_pages((num_panels, _HEADER_BYTES + num_inputs // 4 * _BLOCK_BYTES), torch.uint8)
        shared = weight.data_ptr(), num_inputs, panels.data_ptr(), num_panels, panels.stride(0)
        run([_choose_codes(*shared)])
        counts = panels.view(torch.int64)[:, 8]
        self._exceptions = torch.empty(int(counts.sum()), dtype=torch.int32)
        counts.copy_(self._exceptions.data_ptr() + 4 * (counts.cumsum(0) - counts))
        run([_encode(*shared)])
        return panels

    def multiply(self, x: Rows, output: int, output_stride: int, mode: int, scale: float = 1.0) -> bytes:
        scratch = x.plain_panels.data_ptr() if x.num_rows > TILE_ROWS else 0
        return _multiply(*self.arguments, x.address, x.stride, x.num_rows, output, output_stride, mode, scratch, scale)


class TiedEmbedding(nn.Module):
    """Reads its rows out of the output layer, so that the table is in memory only once."""

    def __init__(self, head: CompactLinear) -> None:
        super().__init__()
        self.weight, self._head = head.weight, head

    def forward(self, token_ids: Tensor) -> Tensor:
        token_ids = token_ids.long().contiguous()
        if not 0 <= token_ids.min() <= token_ids.max() < self._head.width:
            raise IndexError("a token id has no embedding")
        rows = Rows(token_ids.numel(), self._head.num_inputs)
        places = token_ids.data_ptr(), rows.num_rows, rows.address, rows.stride, rows.plain_panels.data_ptr()
        run([_read_rows(self.weight.data_ptr(), self.weight.stride(0), self._head.num_inputs, *places)])
        return rows.values.float().view(*token_ids.shape, -1)


@helper
def _at(address: int, count: int, dtype: Any) -> Any:
    return numba.carray(pointer(address), count, dtype)


@kernel("qqqqq")
def _choose_codes(block: Any) -> None:
    """Writes each header, with the length of the list of exceptions in place of its address."""
    _, _, _, weight, inputs, panels, num_panels, panel_bytes = numba.carray(block, 8, np.int64)
    while True:
        panel = take_ticket(block, 0)
        if panel >= num_panels:
            break
        source = _at(weight + panel * inputs * 64, inputs * 64, np.uint8)
        counts = np.zeros(256, np.int32)
        for index in range(inputs * TILE_COLUMNS):
            counts[source[2 * index + 1]] += 1
        header, num_exceptions = panels + panel * panel_bytes, inputs * TILE_COLUMNS
        for code in range(_NUM_CODES):
            high = 0
            for other in range(256):
                high = other if counts[other] > counts[high] else high
            num_exceptions -= counts[high]
            counts[high] = -1
            for copy in range(4):
                _at(header, 64, np.uint8)[16 * copy + code] = high
        _at(header + 64, 1, np.int64)[0] = num_exceptions + 1


@kernel("qqqqq")
def _encode(block: Any) -> None:
    _, _, _, weight, inputs, panels, num_panels, panel_bytes = numba.carray(block, 8, np.int64)
    while True:
        panel = take_ticket(block, 0)
        if panel >= num_panels:
            break
        header = panels + panel * panel_bytes
        codes, pairs = np.full(256, _NUM_CODES, np.uint8), np.empty(_BLOCK_WEIGHTS // 2, np.int32)
        for code in range(_NUM_CODES):
            codes[_at(header, _NUM_CODES, np.uint8)[code]] = code
        source = _at(weight + panel * inputs * 64, inputs * 16, np.int32)
        halves, exceptions = pairs.view(np.uint8), _at(header + 64, 1, np.int64)[0]
        for number in range(inputs // 4):
            for place in range(TILE_COLUMNS):
                column = place // 8 * 4 + place % 4 + place // 4 % 2 * 16  # as `join_bytes` will put it back
                first = column * inputs // 2 + 2 * number
                pairs[place], pairs[TILE_COLUMNS + place] = source[first], source[first + 1]
            target, seen = _at(header + _HEADER_BYTES + number * _BLOCK_BYTES, _BLOCK_BYTES, np.uint8), 0
            for index in range(64):
                one, other = codes[halves[2 * index + 1]], codes[halves[2 * index + 129]]
                target[index], target[64 + index] = halves[2 * index], halves[2 * index + 128]
                target[128 + index], seen = one & 15 | other << 4, seen | one | other
            for index in range(_BLOCK_WEIGHTS if seen >= _NUM_CODES else 0):
                high = halves[2 * index + 1]
                if codes[high] == _NUM_CODES:
                    _at(exceptions, 1, np.int32)[0] = 256 * (number * _BLOCK_WEIGHTS + index) + high
                    exceptions += 4
        _at(exceptions, 1, np.int32)[0] = _END


@helper
def _decode_product(
    tile: Any, rows: int, row_stride: int, panel: int, inputs: int, ahead: int, ahead_stride: int, plain: int
) -> Any:
    """Unless `plain` is 0, the weights are also written there, as bf16 [inputs / 2, 32 columns, 2]."""
    table, exceptions, at = load(panel), _at(panel + 64, 1, np.int64)[0], panel + _HEADER_BYTES
    prefetch(exceptions + 128)
    exception = _at(exceptions, 1, np.int32)[0]
    for number in range(inputs // 4):
        for line in range(3):
            prefetch(ahead + 64 * line)
        codes = load(at + 128)
        first, second = look_up(table, codes, 0), look_up(table, codes, 4)
        while exception < 256 * _BLOCK_WEIGHTS * (number + 1):
            index = (exception >> 8) - number * _BLOCK_WEIGHTS
            first, second = with_byte(first, index, exception), with_byte(second, index - 64, exception)
            exceptions += 4
            exception = _at(exceptions, 1, np.int32)[0]
        a, b = join_bytes(load(at), first)
        c, d = join_bytes(load(at + 64), second)
        if plain:
            store(plain + 256 * number, a)
            store(plain + 256 * number + 64, b)
            store(plain + 256 * number + 128, c)
            store(plain + 256 * number + 192, d)
        tile = add_products(tile, tile, rows + 8 * number, row_stride, a, b)
        tile = add_products(tile, tile, rows + 8 * number + 4, row_stride, c, d)
        at, ahead = at + _BLOCK_BYTES, ahead + (3 * ahead_stride + 1) // 2
    return tile


@helper
def _product(
    zeros: Any, rows: int, row_stride: int, panel: int, inputs: int, ahead: int, ahead_stride: int, plain: int, row: int
) -> Any:
    """The first tile of rows decompresses the panel, and later tiles read that copy."""
    if row == 0:
        return _decode_product(zeros, rows, row_stride, panel, inputs, ahead, ahead_stride, plain)
    return accumulate(zeros, rows, row_stride, plain, plain + 64, 128, inputs // 2, ahead, (3 * ahead_stride + 3) // 4)


@kernel(MULTIPLY_LAYOUT)
def _multiply(block: Any) -> None:
    multiply_panels(block, _product)


@kernel("qqqqqqqq")
def _read_rows(block: Any) -> None:
    _, _, _, panels, panel_bytes, inputs, token_ids, count, output, stride, scratch = numba.carray(block, 11, np.int64)
    plain = scratch + take_ticket(block, 1) * inputs * 64
    while True:
        row = take_ticket(block, 0)
        if row >= count:
            break
        token_id = _at(token_ids, count, np.int64)[row]
        panel = panels + token_id // TILE_COLUMNS * panel_bytes
        _decode_product(short_tile(), plain, 0, panel, inputs, panel + 1024, 128, plain)
        for pair in range(inputs // 2):
            word = _at(plain, inputs * 16, np.int32)[pair * TILE_COLUMNS + token_id % TILE_COLUMNS]
            _at(output + row * stride, inputs // 2, np.int32)[pair] = word
