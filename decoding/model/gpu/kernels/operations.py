"""Norms, rotary embeddings and the gated activation, one Triton launch each and in fp32 inside."""

import triton
import triton.language as tl
from torch import Tensor

from decoding.model.layers.fused import HeadNorms, Operations

# What a program takes at least: 16 bytes of bf16 for each thread of its four warps.
_CELLS = 1024


class TritonOperations(Operations):
    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous()
        output = x.new_empty(x.shape)
        width = x.shape[-1]
        num_rows, columns = x.numel() // width, triton.next_power_of_2(width)
        rows = max(_CELLS // columns, 1)
        _norm[(triton.cdiv(num_rows, rows),)](
            x, weight, output, num_rows, float(epsilon),
            WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=4 if columns <= 2048 else 8,
        )  # fmt: skip
        return output

    def prepare_heads(
        self, heads: Tensor, num_queries: int, norms: HeadNorms | None, angles: tuple[Tensor, Tensor] | None
    ) -> None:
        if norms is None and angles is None:
            return
        num_rows, num_heads, head_dim = heads.shape
        dims = triton.next_power_of_2(head_dim // 2)
        lines = max(_CELLS // dims, 1)
        query_weight, key_weight, epsilon = norms or (None, None, 0.0)
        cos, sin = (None, None) if angles is None else (x.contiguous() for x in angles)
        _prepare_heads[(triton.cdiv(num_rows * num_heads, lines),)](
            heads, query_weight, key_weight, cos, sin, heads.stride(0), num_rows, float(epsilon),
            HEADS=num_heads, QUERIES=num_queries, HALF=head_dim // 2, DIMS=dims, LINES=lines,
        )  # fmt: skip

    def activate(self, gate_up: Tensor) -> Tensor:
        width = gate_up.shape[-1] // 2
        output = gate_up.new_empty((*gate_up.shape[:-1], width))
        _activate[(triton.cdiv(output.numel(), _CELLS),)](
            gate_up.contiguous(), output, output.numel() // width, WIDTH=width, CELLS=_CELLS
        )
        return output


@triton.jit(do_not_specialize=["num_rows"])
def _norm(
    source: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    x = tl.load(source + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
    gain = tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    tl.store(output + rows * WIDTH + columns, x * inverse_rms * gain, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _prepare_heads(
    all_heads: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    all_cos: tl.tensor,
    all_sin: tl.tensor,
    row_stride: tl.tensor,
    num_rows: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    DIMS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """A line is one head of one row. Its two halves rotate together, by the angles of the first half."""
    lines = (tl.program_id(0) * LINES + tl.arange(0, LINES))[:, None]
    rows, heads = lines // HEADS, lines % HEADS
    dims = tl.arange(0, DIMS)[None, :]
    mask = (rows < num_rows) & (dims < HALF)
    cells = all_heads + rows.to(tl.int64) * row_stride + heads * (2 * HALF) + dims
    first = tl.load(cells, mask, other=0.0).to(tl.float32)
    second = tl.load(cells + HALF, mask, other=0.0).to(tl.float32)
    if query_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first *= inverse_rms * _gain(query_weight + dims, key_weight + dims, heads < QUERIES, dims < HALF)
        second *= inverse_rms * _gain(
            query_weight + HALF + dims, key_weight + HALF + dims, heads < QUERIES, dims < HALF
        )
    if all_cos is not None:
        cos = tl.load(all_cos + rows * (2 * HALF) + dims, mask, other=0.0).to(tl.float32)
        sin = tl.load(all_sin + rows * (2 * HALF) + dims, mask, other=0.0).to(tl.float32)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(cells, first, mask)
    tl.store(cells + HALF, second, mask)


@triton.jit
def _gain(query_weight: tl.tensor, key_weight: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    for_query = tl.load(query_weight, mask, other=0.0).to(tl.float32)
    return tl.where(is_query, for_query, tl.load(key_weight, mask, other=0.0).to(tl.float32))


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    gate_up: tl.tensor, output: tl.tensor, num_rows: tl.tensor, WIDTH: tl.constexpr, CELLS: tl.constexpr
) -> None:
    cells = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    rows = cells // WIDTH
    source = gate_up + cells + rows * WIDTH
    gate = tl.load(source, rows < num_rows, other=0.0).to(tl.float32)
    up = tl.load(source + WIDTH, rows < num_rows, other=0.0).to(tl.float32)
    tl.store(output + cells, gate / (1 + tl.exp(-gate)) * up, rows < num_rows)
