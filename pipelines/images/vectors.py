"""Vectors for `simd.vector_code`. Each operation on one emits an LLVM instruction into the kernel being compiled."""

from functools import reduce
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import ArrayLike, DTypeLike

FUSED = ["contract"]  # lets a product and a sum become one instruction
ORDINARY = ["nnan", "nsz"]  # no NaN and no sign of zero, so that a minimum is one instruction


def vector_type(dtype: np.dtype[Any], lanes: int) -> ir.VectorType:
    element = ir.FloatType() if dtype == np.float32 else ir.IntType(8 * dtype.itemsize)
    return ir.VectorType(element, lanes)


class Vector:
    """Lanes of float32 or integers. A scalar has one lane, and spreads over the lanes of a longer operand."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, dtype: DTypeLike) -> None:
        self.builder = builder
        self.value = value
        self.dtype = np.dtype(dtype)

    def __len__(self) -> int:
        return self.value.type.count

    def __getitem__(self, lanes: slice | ArrayLike) -> "Vector":
        return self._shuffled(self, np.arange(len(self))[lanes])  # type: ignore[index]

    def __add__(self, other: "Operand") -> "Vector":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Operand") -> "Vector":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "Operand") -> "Vector":
        return self._arithmetic("mul", other)

    def multiply_add(self, factor: "Operand", addend: "Operand") -> "Vector":
        """As one instruction, where LLVM might move a shuffle between the two, and so round twice."""
        kind = self.value.type
        signature = ir.FunctionType(kind, [kind] * 3)
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.fmuladd.v{len(self)}f32")
        operands = self.value, self.full_like(factor).value, self.full_like(addend).value
        return Vector(self.builder, self.builder.call(function, operands), self.dtype)

    def astype(self, dtype: DTypeLike) -> "Vector":
        """As in NumPy: floats are truncated, and integers wrap."""
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            cast = {"i": "sitofp", "u": "uitofp", "f": "bitcast"}[self.dtype.kind]
        elif dtype.itemsize < self.dtype.itemsize and self.dtype.kind != "f":
            cast = "trunc"
        else:
            cast = {"i": "sext", "u": "zext", "f": "fptosi"}[self.dtype.kind]
        return Vector(self.builder, getattr(self.builder, cast)(self.value, vector_type(dtype, len(self))), dtype)

    def view(self, dtype: DTypeLike) -> "Vector":
        dtype = np.dtype(dtype)
        lanes = len(self) * self.dtype.itemsize // dtype.itemsize
        return Vector(self.builder, self.builder.bitcast(self.value, vector_type(dtype, lanes)), dtype)

    def minimum(self, other: "Operand") -> "Vector":
        return self.where("<", other, self, other)

    def maximum(self, other: "Operand") -> "Vector":
        return self.where(">", other, self, other)

    def clip(self, least: "Operand", most: "Operand") -> "Vector":
        return self.maximum(least).minimum(most)

    def where(self, comparison: str, other: "Operand", if_so: "Operand", if_not: "Operand") -> "Vector":
        """For "<", as `np.where(self < other, if_so, if_not)`. Of floats and signed integers."""
        operands = self.value, self.full_like(other).value
        choices = self.full_like(if_so).value, self.full_like(if_not).value
        if self.dtype.kind == "f":
            holds = self.builder.fcmp_ordered(comparison, *operands, flags=ORDINARY)
            return Vector(self.builder, self.builder.select(holds, *choices, flags=ORDINARY), self.dtype)
        holds = self.builder.icmp_signed(comparison, *operands)
        return Vector(self.builder, self.builder.select(holds, *choices), self.dtype)

    def sum(self) -> "Vector":
        """Of a power of two of lanes."""
        half = len(self) // 2
        return (self[:half] + self[half:]).sum() if half else self

    def joined(self, other: "Vector") -> "Vector":
        longer = np.arange(max(len(self), len(other)))
        lanes = np.concatenate([longer[: len(self)], len(longer) + longer[: len(other)]])
        return self[longer % len(self)]._shuffled(other[longer % len(other)], lanes)

    @classmethod
    def of_scalar(cls, builder: ir.IRBuilder, value: ir.Value, dtype: DTypeLike) -> Self:
        return cls(builder, builder.bitcast(value, ir.VectorType(value.type, 1)), dtype)

    @property
    def scalar(self) -> ir.Value:
        return self.builder.extract_element(self.value, cgutils.int32_t(0))

    def _shuffled(self, other: "Vector", lanes: ArrayLike) -> "Vector":
        numbers = np.atleast_1d(lanes).tolist()
        mask = ir.Constant(ir.VectorType(cgutils.int32_t, len(numbers)), numbers)
        return Vector(self.builder, self.builder.shuffle_vector(self.value, other.value, mask), self.dtype)

    def full_like(self, other: "Operand") -> "Vector":
        """`other` in this type, and repeated to this length."""
        if isinstance(other, Vector):
            return other.astype(self.dtype)[np.arange(len(self)) % len(other)]
        numbers = np.resize(np.asarray(other, self.dtype), len(self)).tolist()
        return Vector(self.builder, ir.Constant(self.value.type, numbers), self.dtype)

    def _arithmetic(self, instruction: str, other: "Operand") -> "Vector":
        operands = self.value, self.full_like(other).value
        if self.dtype.kind == "f":
            return Vector(self.builder, getattr(self.builder, f"f{instruction}")(*operands, flags=FUSED), self.dtype)
        return Vector(self.builder, getattr(self.builder, instruction)(*operands), self.dtype)


Operand = Vector | ArrayLike


def concatenate(*vectors: Vector) -> Vector:
    return reduce(Vector.joined, vectors)
