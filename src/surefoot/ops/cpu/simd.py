"""Gives Numba a vector of fp32 lanes, with arithmetic, and loads and stores that convert from and to shorter types."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

Pointer = Any
"""The address of a tensor's first element. bf16 is seen as uint16, so only `load`, `store`, `get` and `put` read it."""
Vector = Any

FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
LANES = 32 if "+avx512f" in FEATURES else 8
"""The lanes of a vector. Eight vectors take half of the processor's registers."""
LOG2_E = math.log2(math.e)
OPTIONS = {"error_model": "numpy", "_nrt": False}
helper = register_jitable(forceinline=True, **OPTIONS)
"""Marks a function that kernels call."""

FLOAT = ir.FloatType()
INT = ir.IntType(32)
FLOATS = ir.VectorType(FLOAT, LANES)
INTS = ir.VectorType(INT, LANES)


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emits a call to one of LLVM's intrinsic functions."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def broadcast(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT(0))
    return builder.shuffle_vector(single, single, INTS(None))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == VECTOR:
        return value
    return broadcast(builder, context.cast(builder, value, kind, types.float32))


def _lanewise(emit: Callable[..., Any], result: Any = VECTOR) -> Any:
    """Makes a function for kernels from one that emits code for vectors. A number stands for a vector full of it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
        return emit(builder, *(_as_vector(context, builder, value, kind) for value, kind in pairs))

    return intrinsic(lambda typing, *kinds: (result(types.StarArgTuple(kinds)), generate))


def _define_operator(function: Any, instruction: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        vectors = [_as_vector(context, builder, value, kind) for value, kind in pairs]
        return getattr(builder, instruction)(*vectors, flags=["contract"])

    type_callable(function)(lambda typing: lambda left, right: VECTOR if VECTOR in (left, right) else None)
    for kinds in ((VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)):
        lower_builtin(function, *kinds)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


@type_callable(operator.iadd)
@type_callable(operator.add)
def _type_of_offset(typing: Any) -> Any:
    return lambda left, right: left if isinstance(left, types.CPointer) else None


@lower_builtin(operator.iadd, types.CPointer, types.Integer)
@lower_builtin(operator.add, types.CPointer, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [context.cast(builder, arguments[1], signature.args[1], types.int64)])


def _where_less(builder: Any, left: Any, right: Any, chosen: Any, other: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), chosen, other)


def _reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while vector.type.count > 1:
        half = vector.type.count // 2
        vector = combine(part(builder, vector, 0, half), part(builder, vector, half, half))
    return builder.extract_element(vector, INT(0))


def part(builder: Any, vector: Any, start: int, count: int, step: int = 1) -> Any:
    lanes = list(range(start, start + count * step, step))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT, count)(lanes))


def _largest(builder: Any, vector: Any) -> Any:
    return _reduce(builder, vector, lambda left, right: _where_less(builder, left, right, right, left))


def _exp2(builder: Any, power: Any) -> Any:
    """Emits 2 to a power, within 2e-7. It is 0 below -126, infinite above 127, and NaN for NaN."""
    power = _where_less(builder, power, FLOATS(-127.0), FLOATS(-127.0), power)
    power = _where_less(builder, FLOATS(128.0), power, FLOATS(128.0), power)
    # This sum rounds the power to a whole number, and has that number's biased exponent in its last bits.
    shift = FLOATS(1.5 * 2**23 + 127)
    shifted = builder.fadd(power, shift)
    fraction = builder.fsub(power, builder.fsub(shifted, shift))
    series = FLOATS(math.log(2) ** 6 / math.factorial(6))
    for degree in reversed(range(6)):
        coefficient = FLOATS(math.log(2) ** degree / math.factorial(degree))
        series = call(builder, f"fmuladd.v{LANES}f32", FLOATS, series, fraction, coefficient)
    return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), INTS(23)), FLOATS))


full = _lanewise(lambda builder, value: value)
where_less = _lanewise(_where_less)
"""`where_less(left, right, chosen, other)` has `chosen` in the lanes where `left < right`."""
maximum = _lanewise(lambda builder, left, right: _where_less(builder, left, right, right, left))
absolute = _lanewise(lambda builder, vector: call(builder, f"fabs.v{LANES}f32", FLOATS, vector))
rounded = _lanewise(lambda builder, vector: call(builder, f"rint.v{LANES}f32", FLOATS, vector))
exp2 = _lanewise(_exp2)
total = _lanewise(lambda builder, vector: _reduce(builder, vector, builder.fadd), types.float32)
largest = _lanewise(_largest, types.float32)
lane_numbers = _lanewise(lambda builder: FLOATS(list(map(float, range(LANES)))))


@helper
def tanh(vector: Vector) -> Vector:
    return 1 - 2 / (exp2(vector * (2 * LOG2_E)) + 1)


def _alike(value: Any, element: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return ir.VectorType(element, value.type.count)
    return element


def _widen(builder: Any, stored: Any, kind: Any) -> Any:
    floats = _alike(stored, FLOAT)
    if kind == types.uint16:
        words = _alike(stored, INT)
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats)
    if kind == types.float32:
        return stored
    return builder.sitofp(stored, floats)


def _narrow(builder: Any, value: Any, kind: Any) -> Any:
    if kind == types.float32:
        return value
    words = _alike(value, INT)
    if kind == types.uint16:  # To the nearest bf16, and to the even one in a tie.
        bits = builder.bitcast(value, words)
        is_odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        nearest = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), is_odd), words(16))
        whole = builder.select(builder.fcmp_unordered("uno", value, value), words(0x7FC0), nearest)
    else:
        whole = builder.fptosi(value, words)
    return builder.trunc(whole, _alike(value, ir.IntType(kind.bitwidth)))


def _access(builder: Any, count: Any, whole: Callable[..., Any], masked: Callable[..., Any]) -> None:
    """Emits a vector load or store, which is masked only if `count` is short of a vector, since masks are slow."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (then, otherwise):
        with then:
            whole()
        with otherwise:
            counts = broadcast(builder, builder.trunc(count, INT))
            masked(builder.icmp_signed("<", INTS(list(range(LANES))), counts))


def _vector_at(context: Any, builder: Any, pointer: Any, kind: Any) -> tuple[Any, Any, str]:
    stored = ir.VectorType(context.get_data_type(kind), LANES)
    suffix = f"v{LANES}{'f' if kind == types.float32 else 'i'}{kind.bitwidth}.p0"
    return builder.bitcast(pointer, stored.as_pointer()), stored, suffix


@intrinsic
def load_first(typing: Any, pointer: Any, count: Any) -> Any:
    """Loads a vector, of which the lanes from `count` on are 0 and are not read."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, stored, suffix = _vector_at(context, builder, arguments[0], pointer.dtype)
        result = cgutils.alloca_once(builder, stored)

        def masked(mask: Any) -> None:
            builder.store(call(builder, f"masked.load.{suffix}", stored, address, INT(1), mask, stored(None)), result)

        _access(builder, arguments[1], lambda: builder.store(builder.load(address, align=1), result), masked)
        return _widen(builder, builder.load(result), pointer.dtype)

    return VECTOR(pointer, types.int64), generate


@intrinsic
def store_first(typing: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Stores the first `count` lanes of a vector. For an integer type they must be whole numbers in its range."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, _, suffix = _vector_at(context, builder, arguments[0], pointer.dtype)
        value = _narrow(builder, arguments[1], pointer.dtype)

        def masked(mask: Any) -> None:
            call(builder, f"masked.store.{suffix}", ir.VoidType(), value, address, INT(1), mask)

        _access(builder, arguments[2], lambda: builder.store(value, address, align=1), masked)

    return types.void(pointer, VECTOR, types.int64), generate


@intrinsic
def load(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, _, _ = _vector_at(context, builder, arguments[0], pointer.dtype)
        return _widen(builder, builder.load(address, align=1), pointer.dtype)

    return VECTOR(pointer), generate


@intrinsic
def store(typing: Any, pointer: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, _, _ = _vector_at(context, builder, arguments[0], pointer.dtype)
        builder.store(_narrow(builder, arguments[1], pointer.dtype), address, align=1)

    return types.void(pointer, VECTOR), generate


@intrinsic
def get(typing: Any, pointer: Any) -> Any:
    """Reads one number as fp32."""
    return types.float32(pointer), lambda _, builder, __, values: _widen(
        builder, builder.load(values[0]), pointer.dtype
    )


@intrinsic
def put(typing: Any, pointer: Any, value: Any) -> Any:
    """Writes one number in the pointer's type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(_narrow(builder, arguments[1], pointer.dtype), arguments[0])

    return types.void(pointer, types.float32), generate


@intrinsic
def pointer_like(typing: Any, address: Any, like: Any) -> Any:
    """Returns an address, which is an integer or a pointer, as a pointer of the same type as `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return convert(arguments[0], arguments[1].type)

    return like(address, like), generate


@intrinsic
def scratch(typing: Any, count: Any, kind: Any) -> Any:
    """Returns room on the stack for `count` numbers, until the calling function returns. Never call it in a loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        room = builder.alloca(context.get_data_type(kind.dtype), arguments[0])
        room.align = 64
        return room

    return types.CPointer(kind.dtype)(types.int64, kind), generate


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    """Starts to bring a cache line into the second-level cache. Any address is safe."""
    return types.void(pointer), lambda _, builder, __, values: emit_prefetch(builder, values[0])


def emit_prefetch(builder: Any, pointer: Any) -> None:
    call(builder, "prefetch.p0", ir.VoidType(), builder.bitcast(pointer, cgutils.voidptr_t), INT(0), INT(2), INT(1))


@helper
def padded(count: int) -> int:
    """Rounds a count of numbers up to whole SIMD vectors."""
    return (count + LANES - 1) // LANES * LANES


@helper
def fill(target: Pointer, count: int, value: float) -> None:
    """Sets `count` numbers in memory to one value, in whole SIMD vectors."""
    for index in range(0, count, LANES):
        store(target + index, full(value))


@helper
def quantize(target: Pointer, source: Pointer, count: int) -> float:
    """Rounds `count` numbers to int8, and returns the scale that restores them. It is NaN if any is not finite."""
    highest = full(1e-30)
    zeros = full(0)
    for index in range(0, count, LANES):
        vector = load_first(source + index, count - index)
        highest = maximum(highest, absolute(vector))
        zeros += 0 * vector
    scale = largest(highest) / 127 + total(zeros)
    if not math.isnan(scale):
        for index in range(0, count, LANES):
            store_first(target + index, rounded(load_first(source + index, count - index) * (1 / scale)), count - index)
    return scale
