"""A vector of floats as a numba value, so that kernels say which operations go side by side.

A vector is 16 wide with AVX-512 and 8 wide elsewhere. It has `+`, `-`, `*` and `/`, with a vector or a number.
Loads and stores take a contiguous array and a flat index, and check no bounds.
"""

import hashlib
import operator
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FEATURES = (numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")
LANES = 16 if "+avx512f" in FEATURES else 8

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

Vector = Any  # What annotations call a value of the type below.

_PACKAGE = Path(__file__).parents[1]
SOURCES = hashlib.sha256(
    b"".join(map(Path.read_bytes, [*sorted(_PACKAGE.glob("cpu/*.py")), _PACKAGE / "layers.py"]))
).hexdigest()

# Kernels allocate nothing, so they need no reference counting.
inlined = numba.njit(error_model="numpy", forceinline=True, _nrt=False, no_cpython_wrapper=True)


def kernel(function: Callable[..., None]) -> Any:
    compiled = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)
    with suppress(RuntimeError):  # Neither the installation nor the user's cache directory can be written.
        compiled.enable_caching()
        # numba notices changes only in a kernel's own file, and a kernel inlines code and constants from others.
        compiled._cache._cache_file._source_stamp = SOURCES
    return compiled


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emits a call to an LLVM intrinsic."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def repeat(builder: Any, scalar: Any) -> Any:
    """Emits a vector with `scalar` in every lane."""
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, I32(0)), blank, INTS([0] * LANES))


def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emits a * b + c."""
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def fetch(builder: Any, address: Any) -> Any:
    """Emits a prefetch."""
    return call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        builder.bitcast(address, FLOATS.as_pointer()),
        I32(0),
        I32(2),
        I32(1),
    )


def _lower(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """An array's data pointer, or a number as a vector."""
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    return value if kind == vector else repeat(builder, context.cast(builder, value, kind, types.float32))


def lanewise(emit: Callable[..., Any], *kinds: Any) -> tuple[Any, Any]:
    """The signature and code of an intrinsic on vectors, any of which may be given as a number."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(_lower(context, builder, kind, arg) for kind, arg in zip(signature.args, args)))

    return vector(*kinds), generate


def _access(emit: Callable[..., Any], result: Any, *kinds: Any) -> tuple[Any, Any]:
    """The same for an intrinsic that takes an array and an index: `emit` gets the address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(_lower(context, builder, signature.args[0], args[0]), [args[1]])
        value = emit(builder, builder.bitcast(address, FLOATS.as_pointer()), *args[2:])
        return context.get_dummy_value() if result == types.none else value

    return result(kinds[0], types.int64, *kinds[1:]), generate


def _first(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), repeat(builder, builder.trunc(count, I32)))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    return _access(lambda b, address: b.load(address, align=4), vector, array)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    return _access(lambda b, address, x: b.store(x, address, align=4), types.none, array, vector)


@intrinsic
def load_some(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Reads only the first `count` lanes; the others are zero."""

    def emit(b: Any, address: Any, count: Any) -> Any:
        return call(b, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, address, I32(4), _first(b, count), FLOATS(None))

    return _access(emit, vector, array, types.int64)


@intrinsic
def store_some(_: Any, array: Any, index: Any, value: Any, count: Any) -> Any:
    """Writes only the first `count` lanes."""

    def emit(b: Any, address: Any, x: Any, count: Any) -> Any:
        return call(b, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), x, address, I32(4), _first(b, count))

    return _access(emit, types.none, array, vector, types.int64)


@inlined
def put(array: Any, index: int, value: Vector, count: int) -> None:
    """`store_some`, but with a plain store where all lanes are wanted: before AVX-512 a masked one is slow."""
    if count >= LANES:
        store(array, index, value)
    else:
        store_some(array, index, value, count)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Starts to bring a line into the second-level cache. The index need not be in bounds."""

    return _access(fetch, types.none, array)


@intrinsic
def splat(_: Any, x: Any) -> Any:
    return lanewise(lambda b, x: x, x)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return lanewise(fused, a, b, c)


@intrinsic
def minimum(_: Any, x: Any, y: Any) -> Any:
    """Gives `y` where either is NaN."""
    return lanewise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y), x, y)


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    """Gives `y` where either is NaN."""
    return lanewise(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y), x, y)


@intrinsic
def below(_: Any, x: Any, y: Any) -> Any:
    """1 where x < y and 0 elsewhere."""
    return lanewise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), repeat(b, F32(1)), FLOATS(None)), x, y)


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return lanewise(lambda b, x: call(b, f"llvm.fabs.v{LANES}f32", FLOATS, x), x)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return lanewise(lambda b, x: call(b, f"llvm.sqrt.v{LANES}f32", FLOATS, x), x)


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes, in every lane."""

    def emit(b: Any, x: Any) -> Any:
        for bit in range(LANES.bit_length() - 1):
            x = b.fadd(x, b.shuffle_vector(x, x, INTS([lane ^ 1 << bit for lane in range(LANES)])))
        return x

    return lanewise(emit, x)


@intrinsic
def _exp2_parts(_: Any, x: Any) -> Any:
    """x minus its nearest integer n, and 2 to the n."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        whole = call(b, f"llvm.rint.v{LANES}f32", FLOATS, args[0])
        bits = b.shl(b.add(b.fptosi(whole, INTS), INTS([127] * LANES)), INTS([23] * LANES))
        return context.make_tuple(b, signature.return_type, [b.fsub(args[0], whole), b.bitcast(bits, FLOATS)])

    return types.UniTuple(vector, 2)(x), generate


@inlined
def exp(x: Vector) -> Vector:
    """For x up to 0, by Taylor's series about the nearest power of two. The relative error is below 3e-7 near 0."""
    rest, power = _exp2_parts(maximum(-80, x) * 1.4426950408889634)
    t, series = rest * 0.6931471805599453, splat(1 / 720)
    for term in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, t, term)
    return series * power


def _define(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    @type_callable(symbol)
    def _(context: Any) -> Any:
        return lambda x, y: vector if vector in (x, y) else None

    for pair in [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]:
        lower_builtin(symbol, *pair)(lanewise(lambda b, x, y: getattr(b, instruction)(x, y))[1])


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
