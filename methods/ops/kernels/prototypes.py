"""Self-distillation's cross-entropies: a program for each row of logits gives its loss, and writes its gradient."""

import triton
import triton.language as tl
from torch import Tensor

from .rows import row_log_sum

BLOCK = 2048


@triton.jit
def teacher_sums_kernel(teacher, shifts, log_sums, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    one = tl.full((), 1, shifts.dtype.element_ty)
    tl.store(log_sums + row, row_log_sum(teacher + row * width, one, shifts, width, True, BLOCK))


@triton.jit
def cross_entropies_kernel(
    logits, teacher, shifts, teacher_sums, pairs, losses, samples, width, TEACHERS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    view = row // samples
    one = tl.full((), 1, shifts.dtype.element_ty)
    log_sum = row_log_sum(logits + row * width, one, shifts, width, False, BLOCK)
    entropies = tl.zeros((BLOCK,), log_sum.dtype)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        shift = tl.load(shifts + columns, inside, other=0.0)
        log_shares = tl.load(logits + row * width + columns, inside, other=0.0).to(shift.dtype) - log_sum
        shares = tl.exp(log_shares)
        gradient = tl.zeros((BLOCK,), shift.dtype)
        for other in tl.static_range(TEACHERS):
            partner = other * samples + row % samples
            scores = tl.load(teacher + partner * width + columns, inside, other=-float("inf")).to(shift.dtype)
            targets = tl.exp(scores - shift - tl.load(teacher_sums + partner))
            weight = tl.load(pairs + view * TEACHERS + other)
            entropies -= weight * targets * log_shares
            gradient += weight * (shares - targets)
        tl.store(logits + row * width + columns, gradient.to(logits.dtype.element_ty), inside)
    tl.store(losses + row, tl.sum(entropies, 0))


def cross_entropies_(logits: Tensor, teacher_logits: Tensor, shifts: Tensor, pairs: Tensor) -> Tensor:
    views, samples, width = logits.shape
    teacher_sums = shifts.new_empty(teacher_logits.shape[:2])
    teacher_sums_kernel[(teacher_sums.numel(),)](teacher_logits, shifts, teacher_sums, width, BLOCK, num_warps=8)
    losses = shifts.new_empty(views, samples)
    cross_entropies_kernel[(losses.numel(),)](
        logits,
        teacher_logits,
        shifts,
        teacher_sums,
        pairs,
        losses,
        samples,
        width,
        len(teacher_logits),
        BLOCK,
        num_warps=8,
    )
    return losses.sum(0)
