"""Sinkhorn's balanced assignment, iterating only the two scaling vectors."""

from typing import Any

import torch
from torch import Tensor

from ...distributed import all_max_, all_sum_
from .backend import backend_for
from .precision import full_precision


def affinities_of(scores: Tensor, epsilon: float) -> tuple[Any, Tensor]:
    """exp(scores / ε) as a matrix that is safe from overflow, and the row scales that complete it.

    A column's peak cancels at the first rescaling. A row's peak does not, so it becomes the row's first scale,
    which may underflow harmlessly. Every row and column then holds a 1, and no sum can vanish.
    """
    scores = scores.contiguous()
    affinities = backend_for(scores).Affinities(scores, all_max_(scores.amax(0)), epsilon)
    return affinities, (affinities.row_peaks / epsilon).exp()


def balance_columns(affinities: Any, row_scales: Tensor) -> Tensor:
    """The scales that give all columns the same sum over all ranks, the largest being 1."""
    sums = all_sum_(affinities.column_sums(row_scales))
    return sums.amin() / sums


@torch.no_grad()
@full_precision
def sinkhorn(scores: Tensor, epsilon: float = 0.05, iterations: int = 3, rows: int | None = None) -> Tensor:
    """SwAV's codes for (samples, prototypes) cosines: rows sum to 1, and prototypes get roughly equal shares.

    Only the first `rows` are written out; the rest, such as a queue's, take part in the balancing alone.
    """
    affinities, row_scales = affinities_of(scores, epsilon)
    column_scales = balance_columns(affinities, row_scales)
    for _ in range(iterations - 1):
        column_scales = balance_columns(affinities, 1 / affinities.row_sums(column_scales))
    return affinities.codes(column_scales, len(scores) if rows is None else rows)
