"""Explicit SIMD for Numba kernels, for the loops that LLVM does not vectorise well unaided.

A function marked `@vector_code` is traced: it runs as Python while a kernel is compiled, and what it does to its
`Vector`s and `Memory`s becomes part of that kernel. So Python's loops are unrolled, and `loop` and `cases` make the
kernel's own. LLVM maps the vectors onto whatever registers the processor has.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from .vectors import Vector, vector_type

CACHE_LINE = 64  # bytes


class Memory:
    """A contiguous array. Positions count elements from its start, and are not checked."""

    def __init__(self, builder: ir.IRBuilder, data: ir.Value, dtype: np.dtype[Any]) -> None:
        self.builder = builder
        self.dtype = dtype
        self._data = data

    def load(self, position: Vector | int, lanes: int) -> Vector:
        return Vector(self.builder, self.builder.load(self._pointer(position, lanes), align=1), self.dtype)

    def store(self, position: Vector | int, values: Vector) -> None:
        self.builder.store(values.astype(self.dtype).value, self._pointer(position, len(values)), align=1)

    def stream(self, position: Vector, values: Vector) -> None:
        """Store whole cache lines past the caches, which spares reading them first. The kernel must then `fence`."""
        store = self.builder.store(values.value, self._pointer(position, len(values)), align=CACHE_LINE)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([cgutils.int32_t(1)]))

    def prefetch(self, position: Vector) -> None:
        """Ask for the cache line at `position`. Past the array's end it does nothing."""
        address = self.builder.bitcast(self._pointer(position, 1), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        self.builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # for reading, keep it near, data

    def _pointer(self, position: Vector | int, lanes: int) -> ir.Value:
        offset = position.scalar if isinstance(position, Vector) else cgutils.intp_t(position)
        element = self.builder.gep(self._data, [offset])
        return self.builder.bitcast(element, vector_type(self.dtype, lanes).as_pointer())


class Sum:
    """A running total of float32 lanes."""

    def __init__(self, builder: ir.IRBuilder, lanes: int) -> None:
        self._builder = builder
        self._slot = cgutils.alloca_once(builder, vector_type(np.dtype(np.float32), lanes), zfill=True)

    @property
    def total(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot), np.float32)

    def add(self, values: Vector) -> None:
        self._builder.store((self.total + values).value, self._slot)


def loop(stop: Vector, step: Vector | int = 1) -> Iterator[Vector]:
    """As `range(0, stop, step)`. The body is traced once, so only a `Sum` can carry a value to the next round."""
    bounds = cgutils.intp_t(0), stop.scalar, stop.full_like(step).scalar
    with cgutils.for_range_slice(stop.builder, *bounds) as (index, _):
        yield Vector.of_scalar(stop.builder, index, np.int64)


def blocks(length: Vector, lanes: int) -> Iterator[Vector]:
    """Their starts, in a run of at least `lanes` values. The last overlaps its neighbour, so as not to overrun."""
    for start in loop(length, lanes):
        yield start.minimum(length - lanes)


def cases(number: Vector, numbers: range) -> Iterator[int]:
    """The body is traced for each of `numbers`, and the kernel runs the one that is nearest to `number`."""
    chosen = number.astype(np.int64).clip(numbers[0], numbers[-1]).scalar
    for case in numbers:
        with number.builder.if_then(number.builder.icmp_signed("==", chosen, cgutils.intp_t(case))):
            yield case


def _traced(context: Any, builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> Vector | Memory:
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError("Vector code takes contiguous arrays.")
        return Memory(builder, context.make_array(kind)(context, builder, value).data, as_dtype(kind.dtype))
    if isinstance(kind, types.Boolean):
        return Vector.of_scalar(builder, builder.zext(value, cgutils.intp_t), np.int64)
    return Vector.of_scalar(builder, value, as_dtype(kind))


def vector_code(function: Callable[..., Vector | None]) -> Any:
    """Make `function` callable from kernels. It gives nothing or one float32."""
    declared = inspect.signature(function)
    result_type = types.void if declared.return_annotation is None else types.float32

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result = function(*(_traced(context, builder, *each) for each in zip(signature.args, values, strict=True)))
        return context.get_dummy_value() if result is None else result.scalar

    def infer(_: Any, *given: types.Type) -> Any:
        return result_type(*map(types.unliteral, given)), build

    typing_context = inspect.Parameter("_", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    infer.__signature__ = inspect.Signature([typing_context, *declared.parameters.values()])  # type: ignore[attr-defined]
    infer.__name__ = function.__name__
    return intrinsic(infer)


@vector_code
def fence(array: Memory) -> None:
    """Show other threads what was streamed to the array."""
    array.builder.fence("seq_cst")


@vector_code
def prefetch_run(array: Memory, start: Vector, length: Vector) -> None:
    """Fetch what is needed next while the arithmetic runs. Waiting for memory would take a third of the time."""
    for position in loop(length, CACHE_LINE // array.dtype.itemsize):
        array.prefetch(start + position)
