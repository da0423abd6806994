"""Explicit SIMD for Numba kernels, for sums over filter taps, which LLVM does not vectorise unaided.

A value of `Lanes(n)` is n float32 in registers. LLVM maps it onto whatever vectors the processor has.
Positions count elements from the start of a contiguous array, and are not checked.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

from ...common.jit import inline

WIDE = 32
DOUBLE = 64


class Lanes(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        self.vector = ir.VectorType(ir.FloatType(), count)
        super().__init__(f"Lanes({count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, position: Any, count: int) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), count)
    return builder.bitcast(builder.gep(data, [position]), vector.as_pointer())


@intrinsic(prefer_literal=True)
def zeros(_: Any, count: Any) -> Any:
    lanes = Lanes(count.literal_value)
    return lanes(count), lambda *_: ir.Constant(lanes.vector, None)


@intrinsic
def add_weighted(_: Any, total: Any, weight: Any, array: Any, position: Any) -> Any:
    """total + weight × array[position : position + n], for float32 or unsigned integers."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values = builder.load(_pointer(context, builder, array, arguments[2], arguments[3], total.count), align=1)
        if array.dtype != types.float32:
            values = builder.uitofp(values, total.vector)
        first = builder.insert_element(ir.Constant(total.vector, None), arguments[1], cgutils.int32_t(0))
        spread = ir.Constant(ir.VectorType(cgutils.int32_t, total.count), None)
        product = builder.fmul(builder.shuffle_vector(first, first, spread), values, flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return total(total, types.float32, array, types.intp), build


@intrinsic
def store(_: Any, array: Any, position: Any, values: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _pointer(context, builder, array, arguments[0], arguments[1], values.count), align=1
        )

    return types.void(array, types.intp, values), build


@intrinsic
def copy_four(_: Any, source: Any, start: Any, target: Any, position: Any) -> Any:
    """target[position : position + 4] = source[start : start + 4], as one load and one store."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        values = builder.load(_pointer(context, builder, source, arguments[0], arguments[1], 4), align=1)
        builder.store(values, _pointer(context, builder, target, arguments[2], arguments[3], 4), align=1)

    return types.void(source, types.intp, target, types.intp), build


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Ask for the cache line at `position`. Past the array's end it does nothing."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        address = builder.bitcast(_pointer(context, builder, array, arguments[0], arguments[1], 1), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (1, 3, 1))])  # for writing, keep it near, data

    return types.void(array, types.intp), build


@inline
def blend_runs(
    source: NDArray[Any],
    starts: NDArray[np.int64],
    weights: NDArray[np.float32],
    length: int,
    out: NDArray[np.float32],
    out_start: int,
) -> None:
    """out[out_start + i] = Σ weights[t] × source[starts[t] + i], for i below `length`. Arrays are flat."""
    if length < WIDE:
        for i in range(length):
            single = np.float32(0)
            for tap in range(len(starts)):
                single += weights[tap] * np.float32(source[starts[tap] + i])
            out[out_start + i] = single
    else:
        # Several sums in flight hide the latency of each.
        bulk = length // DOUBLE * DOUBLE
        for i in range(0, bulk, DOUBLE):
            double = zeros(DOUBLE)
            for tap in range(len(starts)):
                double = add_weighted(double, weights[tap], source, starts[tap] + i)
            store(out, out_start + i, double)
        for block in range(bulk, length, WIDE):
            i = min(block, length - WIDE)  # the last block overlaps its neighbour, so as not to overrun
            total = zeros(WIDE)
            for tap in range(len(starts)):
                total = add_weighted(total, weights[tap], source, starts[tap] + i)
            store(out, out_start + i, total)


@inline
def prefetch_run(array: NDArray[Any], start: int, length: int) -> None:
    """Fetch what is needed next while the arithmetic runs. Waiting for memory would take a third of the time."""
    for position in range(start, start + length, 64 // array.itemsize):
        prefetch(array, position)
