"""SwAV's swapped prediction over all crops at once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backend import backend_for
from .precision import full_precision


class _Swapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, codes: Tensor, temperature: float) -> Tensor:
        total, ctx.gradient = backend_for(scores).swapped(scores, codes, temperature)
        terms = len(codes) * (len(scores) - 1) * scores.shape[1]
        ctx.scale = 1 / (terms * temperature)
        return total / terms

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if ctx.gradient is None:
            raise RuntimeError("swapped_loss scales its gradient in place, so it allows one backward pass.")
        gradient = ctx.gradient
        ctx.gradient = None
        return gradient(upstream * ctx.scale), None, None


@full_precision
def swapped_loss(scores: Tensor, codes: Tensor, temperature: float = 0.1) -> Tensor:
    """The mean cross-entropy of each view's scores against the codes of every other global view.

    `scores` is (views, images, prototypes), global views first. `codes` is (global views, images, prototypes),
    with rows that sum to 1.
    """
    if scores.ndim != 3 or scores.shape[1:] != codes.shape[1:] or len(codes) > len(scores):
        raise ValueError(f"Scores {tuple(scores.shape)} and codes {tuple(codes.shape)} do not belong together.")
    return _Swapped.apply(scores.contiguous(), codes.detach().to(scores.dtype).contiguous(), temperature)
