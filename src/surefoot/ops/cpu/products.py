"""The inner loop of every matrix product in our kernels: a few rows times one vector of columns, held in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from surefoot.ops.cpu.simd import FEATURES, FLOATS, INT, INTS, LANES, VECTOR, broadcast, call, emit_prefetch, part

ROWS = 8
"""The most rows in one product."""


def _in_halves(builder: Any, name: str, *vectors: Any) -> Any:
    """Applies an instruction of AVX-512 to each of the two registers that hold a vector."""
    halves = []
    for start in (0, 16):
        arguments = [part(builder, vector, start, 16) for vector in vectors]
        halves.append(call(builder, name, arguments[0].type, *arguments))
    return builder.shuffle_vector(*halves, INTS(list(range(LANES))))


def _fp32_step(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    factors = [builder.bitcast(words, FLOATS) for words in (left, right)]
    return call(builder, f"fmuladd.v{LANES}f32", FLOATS, *factors, sums)


def _bf16_step(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    if "+avx512bf16" in FEATURES:
        return _in_halves(builder, "x86.avx512bf16.dpbf16ps.512", sums, right, left)
    sums = _fp32_step(builder, sums, builder.shl(left, INTS(16)), builder.shl(right, INTS(16)))
    return _fp32_step(builder, sums, builder.and_(left, INTS(-(2**16))), builder.and_(right, INTS(-(2**16))))


def _int8_step(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    if "+avx512vnni" in FEATURES:
        return _in_halves(builder, "x86.avx512.vpdpbusd.512", sums, right, left)
    # Products of 16-bit numbers that are summed in pairs are one instruction on most processors.
    shorts = ir.VectorType(ir.IntType(16), 2 * LANES)
    wide = ir.VectorType(INT, 2 * LANES)
    for shift in (0, 8):
        signed = builder.ashr(builder.shl(builder.bitcast(left, shorts), shorts(shift)), shorts(8))
        unsigned = builder.lshr(builder.shl(builder.bitcast(right, shorts), shorts(shift)), shorts(8))
        products = builder.mul(builder.sext(signed, wide), builder.sext(unsigned, wide))
        sums = builder.add(sums, builder.add(*(part(builder, products, start, LANES, 2) for start in (0, 1))))
    return sums


_STEPS = {types.float32: _fp32_step, types.uint16: _bf16_step, types.int8: _int8_step}


@intrinsic(prefer_literal=True)
def multiply(typing: Any, rows: Any, left: Any, strides: Any, right: Any, depth: Any, ahead: Any) -> Any:
    """Returns `left` [rows, depth] times `right` [depth, LANES], as a tuple with a vector for each row.

    `rows` is a constant. Both factors are read in words of 32 bits, which hold one fp32, or two bf16 or four bytes that
    follow each other in depth. The bytes of `left` are signed, and those of `right` are not. `strides` are in words:
    from row to row of `left`, from step to step of `left` and of `right`, and from step to step of what is prefetched,
    which begins at `ahead` unless that is None.
    """
    if not isinstance(rows, types.IntegerLiteral):
        return None
    step = _STEPS[left.dtype]
    sums_type = INTS if left.dtype == types.int8 else FLOATS

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, left_words, stride_values, right_words, steps, ahead_words = arguments
        row_stride, left_stride, right_stride, ahead_stride = cgutils.unpack_tuple(builder, stride_values)
        all_sums = [cgutils.alloca_once_value(builder, sums_type(None)) for _ in range(rows.literal_value)]

        def word(pointer: Any, index: Any, stride: Any) -> Any:
            return builder.gep(builder.bitcast(pointer, INT.as_pointer()), [builder.mul(index, stride)])

        with cgutils.for_range(builder, steps) as loop:
            if ahead != types.none:
                emit_prefetch(builder, word(ahead_words, loop.index, ahead_stride))
            columns = builder.bitcast(word(right_words, loop.index, right_stride), INTS.as_pointer())
            columns = builder.load(columns, align=4)
            first = word(left_words, loop.index, left_stride)
            for row, sums in enumerate(all_sums):
                factor = broadcast(builder, builder.load(word(first, steps.type(row), row_stride)))
                builder.store(step(builder, builder.load(sums), factor, columns), sums)
        results = [builder.load(sums) for sums in all_sums]
        if sums_type is INTS:
            results = [builder.sitofp(sums, FLOATS) for sums in results]
        return context.make_tuple(builder, signature.return_type, results)

    result = types.UniTuple(VECTOR, rows.literal_value)
    return result(rows, left, types.UniTuple(types.int64, 4), right, types.int64, ahead), generate
