"""SIGReg (Balestriero and LeCun 2025): how far embeddings are from a standard Gaussian, along random directions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...common.collectives import from_first_rank, gather, ranks
from .precision import full_precision, unit

KNOTS = 16  # evenly spaced up to the last; a seventeenth at 0 would add nothing
LAST_KNOT = 3.0
SPACING = LAST_KNOT / KNOTS


class _WaveSums(torch.autograd.Function):
    """Σ exp(i t u) over the samples of (..., samples, directions), at each knot t, as (knots, ..., directions, 2).

    The knots are evenly spaced, so each wave is a power of the first. That takes one sine and cosine for each value,
    and no tensor with an entry for every sample and knot.
    """

    @staticmethod
    def forward(ctx: Any, projections: Tensor) -> Tensor:
        angles = SPACING * projections
        first = torch.complex(angles.cos(), angles.sin())
        ctx.save_for_backward(first)
        wave = first.clone()
        sums = [torch.view_as_real(wave).sum(-3)]
        for _ in range(KNOTS - 1):
            sums.append(torch.view_as_real(wave.mul_(first)).sum(-3))
        return torch.stack(sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (first,) = ctx.saved_tensors
        of_cosines, of_sines = upstream.unsqueeze(-3).unbind(-1)
        slopes = torch.complex(of_sines, of_cosines)
        polynomial = torch.zeros_like(first)
        for knot in range(KNOTS, 0, -1):  # by Horner's rule
            polynomial.add_(slopes[knot - 1], alpha=knot * SPACING).mul_(first)
        return polynomial.real


@full_precision
def sigreg(embeddings: Tensor, directions: int | Tensor = 1024) -> Tensor:
    """The Epps-Pulley statistic of (..., samples, width) embeddings, averaged over directions and leading dimensions.

    It spans the samples of all ranks. `directions` is a number to draw, or (directions, width) vectors of any length
    that are equal on all ranks. A true Gaussian scores about 1.05. Any mismatch grows with the samples.
    """
    if isinstance(directions, int):
        directions = from_first_rank(embeddings.new_empty(directions, embeddings.shape[-1]).normal_())
    samples = embeddings.shape[-2] * ranks()
    sums = _WaveSums.apply(embeddings @ unit(directions.to(embeddings.dtype)).T)
    cosines, sines = (gather(sums[None]).sum(0) / samples).flatten(1, -2).unbind(-1)

    knots = SPACING * torch.arange(1, KNOTS + 1, dtype=embeddings.dtype, device=embeddings.device)
    gaussian = torch.exp(-knots.square() / 2)
    weights = 2 * SPACING * gaussian
    weights[-1] /= 2  # the trapezoid rule
    errors = (cosines - gaussian[:, None]).square() + sines.square()
    return samples * weights @ errors.mean(1)
