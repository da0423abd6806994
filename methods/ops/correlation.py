"""The squared products between dimensions, which Barlow Twins and VICReg penalise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .precision import full_precision


@contextmanager
def _tensor_float_32() -> Iterator[None]:
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


class _TensorCoreProduct(torch.autograd.Function):
    """A product in TF32, both ways. The setting is not left on, since a temperature would magnify its rounding."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        with _tensor_float_32():
            return left @ right

    @staticmethod
    @once_differentiable
    @full_precision
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        with _tensor_float_32():
            return upstream @ right.T, left.T @ upstream


def squared_products(first: Tensor, second: Tensor) -> Tensor:
    """The sum of squares of firstᵀ·second, for two (samples, width) matrices."""
    product = _TensorCoreProduct.apply
    if len(first) >= first.shape[1]:
        return product(first.T, second).square().sum()
    # The samples' Gram matrices give the same sum, and are smaller.
    gram = product(first, first.T)
    return (gram * (gram if second is first else product(second, second.T))).sum()
