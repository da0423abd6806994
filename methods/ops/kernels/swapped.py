"""SwAV's swapped prediction: a program for each row gives its loss and its gradient."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from .rows import row_log_sum

BLOCK = 1024


@triton.jit
def swapped_kernel(
    scores, codes, losses, gradient, images, width, SHARPNESS: tl.constexpr, GLOBALS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    view = row // images
    image = row % images
    scale = tl.full((), SHARPNESS, scores.dtype.element_ty)
    log_sum = row_log_sum(scores + row * width, scale, scores, width, False, BLOCK)

    terms = tl.where(view < GLOBALS, GLOBALS - 1, GLOBALS)
    entropies = tl.zeros((BLOCK,), scale.dtype)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        log_shares = tl.load(scores + row * width + columns, columns < width, other=0.0) * scale - log_sum
        targets = tl.zeros((BLOCK,), scale.dtype)
        for other in tl.static_range(GLOBALS):
            if view != other:
                targets += tl.load(codes + (other * images + image) * width + columns, columns < width, other=0.0)
        entropies -= targets * log_shares
        tl.store(gradient + row * width + columns, terms * tl.exp(log_shares) - targets, columns < width)
    tl.store(losses + row, tl.sum(entropies, 0))


def swapped(scores: Tensor, codes: Tensor, temperature: float) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    views, images, width = scores.shape
    losses = scores.new_empty(views, images)
    gradient = torch.empty_like(scores)
    swapped_kernel[(views * images,)](
        scores, codes, losses, gradient, images, width, 1 / temperature, len(codes), BLOCK
    )
    return losses.sum(), gradient.mul_
