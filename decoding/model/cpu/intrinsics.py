"""Gives Numba what it lacks: a vector of 16 floats, and memory by address. Addresses and strides count bytes."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_FLOATS, _WORDS, _HALVES = (ir.VectorType(t, LANES) for t in (ir.FloatType(), ir.IntType(32), ir.IntType(16)))
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_ADDRESS, _FLOAT = types.int64, types.float32


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function that emits LLVM IR callable from compiled code."""

    def decorate(emit: Callable[..., Any]) -> Any:
        typed = (signature, lambda context, builder, _, values: emit(builder, *values))
        typers = (lambda context, a: typed, lambda context, a, b: typed, lambda context, a, b, c: typed)
        return intrinsic(typers[len(signature.args) - 1])

    return decorate


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _repeat(builder: Any, value: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), kind.count)(None))


@_instruction(_VECTOR(_FLOAT))
def splat(builder: Any, value: Any) -> Any:
    return _repeat(builder, value, _FLOATS)


@_instruction(_VECTOR(_ADDRESS))
def load(builder: Any, address: Any) -> Any:
    return builder.load(_at(builder, address, _FLOATS), align=4)


@_instruction(types.void(_ADDRESS, _VECTOR))
def store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, _at(builder, address, _FLOATS), align=4)


@_instruction(types.void(_ADDRESS, _VECTOR))
def store_bf16(builder: Any, address: Any, vector: Any) -> None:
    rounded = _call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", _HALVES, vector)
    builder.store(rounded, _at(builder, address, _HALVES), align=2)


@_instruction(types.voidptr(_ADDRESS))
def pointer(builder: Any, address: Any) -> Any:
    """For `numba.carray`."""
    return builder.inttoptr(address, cgutils.voidptr_t)


@_instruction(types.void(_ADDRESS, _ADDRESS))
def call(builder: Any, function: Any, argument: Any) -> None:
    builder.call(_at(builder, function, ir.FunctionType(ir.VoidType(), [argument.type])), [argument])


@_instruction(types.void(_ADDRESS))
def prefetch(builder: Any, address: Any) -> None:
    for_reading, into_level_2, data = map(ir.IntType(32), (0, 2, 1))
    target = _at(builder, address, ir.IntType(8))
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, for_reading, into_level_2, data)


@_instruction(types.int64(types.voidptr, types.int64))
def take_ticket(builder: Any, counters: Any, index: Any) -> Any:
    """Atomic fetch-and-increment of `counters[index]`. Threads share out work with it."""
    counter = builder.gep(builder.bitcast(counters, index.type.as_pointer()), [index])
    return builder.atomic_rmw("add", counter, index.type(1), "monotonic")


@_instruction(_VECTOR(_VECTOR, _VECTOR))
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """Lane by lane. A NaN in `a` propagates."""
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


@_instruction(_VECTOR(_VECTOR, _VECTOR, _VECTOR))
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "llvm.fma.v16f32", _FLOATS, a, b, c)


@_instruction(_VECTOR(_VECTOR))
def rounded(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.rint.v16f32", _FLOATS, vector)


@_instruction(_VECTOR(_VECTOR, _VECTOR))
def times_power_of_2(builder: Any, vector: Any, exponents: Any) -> Any:
    all_lanes, usual_rounding = ir.IntType(16)(-1), ir.IntType(32)(4)
    name = "llvm.x86.avx512.mask.scalef.ps.512"
    return _call(builder, name, _FLOATS, vector, exponents, vector, all_lanes, usual_rounding)


@_instruction(_FLOAT(_VECTOR))
def lane_max(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), vector)


@_instruction(_FLOAT(_VECTOR))
def lane_sum(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), ir.FloatType()(0), vector)


@_instruction(_VECTOR(_VECTOR, _VECTOR, types.int32))
def look_up(builder: Any, table: Any, codes: Any, shift: Any) -> Any:
    """64 bytes, each chosen by four bits of a byte of `codes`. The table is 16 bytes, four times over."""
    shifted = builder.lshr(builder.bitcast(codes, _WORDS), _repeat(builder, shift, _WORDS))
    indexes = builder.and_(builder.bitcast(shifted, _BYTES), _BYTES([15] * 64))
    found = _call(builder, "llvm.x86.avx512.pshuf.b.512", _BYTES, builder.bitcast(table, _BYTES), indexes)
    return builder.bitcast(found, _FLOATS)


@_instruction(_VECTOR(_VECTOR, types.int8, types.int8))
def with_byte(builder: Any, vector: Any, index: Any, value: Any) -> Any:
    """Changes nothing if the index lies outside the vector."""
    is_there = builder.icmp_signed("==", _BYTES(list(range(64))), _repeat(builder, index, _BYTES))
    changed = builder.select(is_there, _repeat(builder, value, _BYTES), builder.bitcast(vector, _BYTES))
    return builder.bitcast(changed, _FLOATS)


@_instruction(types.UniTuple(_VECTOR, 2)(_VECTOR, _VECTOR))
def join_bytes(builder: Any, low: Any, high: Any) -> Any:
    """Two vectors of 16-bit values. Of every 16 bytes, the first 8 go to the one and the rest to the other."""
    low, high, halves = builder.bitcast(low, _BYTES), builder.bitcast(high, _BYTES), []
    for first in (0, 8):
        order = [first + lane + at + source for lane in range(0, 64, 16) for at in range(8) for source in (0, 64)]
        joined = builder.shuffle_vector(low, high, ir.VectorType(ir.IntType(32), 64)(order))
        halves.append(builder.bitcast(joined, _FLOATS))
    return cgutils.pack_array(builder, halves)


def _tile_instruction(emit_cell: Callable[..., Any]) -> Any:
    """A tile is a tuple with two vectors for each row. This makes `f(tile, other_tile, rows, row_stride, left, right)`.

    Each cell comes from the two tiles' cells, a 32-bit word at its row's address, and its side's vector.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tile, other, address, stride, *sides = values
        for index in range(tile.type.count):
            word = _repeat(builder, builder.load(_at(builder, address, ir.IntType(32)), align=4), _WORDS)
            cells = (builder.extract_value(cells, index) for cells in (tile, other))
            tile = builder.insert_value(tile, emit_cell(builder, *cells, word, sides[index % 2]), index)
            address = builder.add(address, stride) if index % 2 else address
        return tile

    return intrinsic(lambda context, a, b, c, d, e, f: (a(a, a, _ADDRESS, _ADDRESS, _VECTOR, _VECTOR), emit))


@_tile_instruction
def add_products(builder: Any, sums: Any, _: Any, pair: Any, pairs: Any) -> Any:
    """Adds the dot products of bf16 pairs to a tile."""
    return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, builder.bitcast(pairs, _WORDS), pair)


@_tile_instruction
def start_integers(builder: Any, _a: Any, _b: Any, word: Any, _side: Any) -> Any:
    """A tile whose vectors hold 32-bit integers instead of floats."""
    return builder.bitcast(word, _FLOATS)


@_tile_instruction
def add_byte_products(builder: Any, sums: Any, _: Any, signed: Any, unsigned: Any) -> Any:
    """Adds the dot products of four bytes each to a tile of integers."""
    operands = builder.bitcast(sums, _WORDS), builder.bitcast(unsigned, _WORDS), signed
    return builder.bitcast(_call(builder, "llvm.x86.avx512.vpdpbusd.512", _WORDS, *operands), _FLOATS)


@_tile_instruction
def add_scaled(builder: Any, sums: Any, integers: Any, row_scale: Any, column_scales: Any) -> Any:
    scales = builder.fmul(builder.bitcast(row_scale, _FLOATS), column_scales)
    return _call(
        builder, "llvm.fma.v16f32", _FLOATS, builder.sitofp(builder.bitcast(integers, _WORDS), _FLOATS), scales, sums
    )


def _define_operator(symbol: Callable[[Any, Any], Any], name: str) -> None:
    apply = _instruction(_VECTOR(_VECTOR, _VECTOR))(lambda builder, a, b: getattr(builder, name)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


for _symbol, _name in {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}.items():
    _define_operator(_symbol, _name)
