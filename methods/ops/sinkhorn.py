"""Sinkhorn's balanced assignment, iterating only the two scaling vectors.

The matrix is exp((score − column's peak − row's peak) / ε). A column's peak cancels at the first rescaling.
A row's peak does not, so it becomes the row's first scale, which may underflow harmlessly. Every row and
every column then holds a 1: nothing overflows, and no sum vanishes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...common.collectives import all_max_, all_sum_
from ...common.devices import uses_triton
from .backend import backend_for
from .precision import full_precision
from .tiled import Affinities, Matrix, row_tiles

CHECK_EVERY = 10
WIDEST_SCALES = 1e12  # beyond this ratio, entries that underflowed would begin to matter


@torch.no_grad()
@full_precision
def sinkhorn(scores: Tensor, epsilon: float = 0.05, iterations: int = 3, rows: int | None = None) -> Tensor:
    """SwAV's codes for (samples, prototypes) cosines: rows sum to 1, and prototypes get roughly equal shares.

    Only the first `rows` are written out; the rest, such as a queue's, take part in the balancing alone.
    """
    scores = scores.contiguous()
    rows = len(scores) if rows is None else rows
    if uses_triton(scores.device) and scores.shape[1] <= (kernels := backend_for(scores)).WIDEST_ROW:
        return kernels.codes(scores, epsilon, iterations, rows)

    def iterate(column_peaks: Tensor | None) -> tuple[Affinities, list[Tensor]]:
        affinities = Affinities(scores, column_peaks, epsilon)
        sums = [all_sum_(affinities.column_sums((affinities.row_peaks / epsilon).exp()))]
        for _ in range(iterations - 1):
            sums.append(all_sum_(affinities.rebalance(sums[-1].amin() / sums[-1])[1]))
        return affinities, sums

    # The shifts are three passes over memory that cosines at a usual ε do not need. The sums, which all ranks
    # share, show any overflow or vanished row, and on the CPU reading them costs nothing.
    unshifted = scores.device.type == "cpu" and iterations > 1 and epsilon >= 0.025
    affinities, sums = iterate(None if unshifted else all_max_(scores.amax(0)))
    if unshifted and not all(each.amin() > 1 / WIDEST_SCALES and each.amax() < WIDEST_SCALES**2 for each in sums):
        affinities, sums = iterate(all_max_(scores.amax(0)))
    return affinities.codes(sums[-1].amin() / sums[-1], rows)


def _settled(ratios: Tensor, tolerance: float) -> bool:
    """Rounding moves all scales by a common factor, which changes no label, and each by a little more."""
    floor = 4 * len(ratios) * torch.finfo(ratios.dtype).eps
    return bool((ratios / ratios.mean() - 1).abs().sum() <= max(tolerance, floor))


class Assignment(NamedTuple):
    labels: Tensor
    offsets: Tensor  # the transport plan is softmax(sharpness × (logits − offsets)) / samples
    iterations: int
    converged: bool


@torch.no_grad()
@full_precision
def balanced_labels(logits: Matrix, sharpness: float = 25.0, tolerance: float = 0.1, most: int = 1000) -> Assignment:
    """SeLa's labels: the likeliest under `logits` that give all classes about the same size. On one rank's data.

    Float32 is enough, as scales that grow too far apart are folded into the matrix, which is then made again.
    """
    count, classes = logits.shape
    log_sums = torch.empty(count, dtype=logits.dtype, device=logits.device)
    offsets = log_sums.new_full((classes,), -torch.inf)
    for rows in row_tiles(logits):  # results go into place: small pieces kept between tiles would fragment the heap
        tile = logits[rows]
        torch.logsumexp(tile, 1, out=log_sums[rows])
        torch.maximum(offsets, (tile - log_sums[rows, None]).amax(0), out=offsets)
    affinities = Affinities(logits, offsets, 1 / sharpness)
    row_scales = (sharpness * (affinities.row_peaks - log_sums)).exp()
    sums = affinities.column_sums(row_scales)
    converged = False
    for iteration in range(most):
        scales = count / classes / sums.clamp_min(1 / WIDEST_SCALES)
        earlier = row_scales
        row_scales, sums = affinities.rebalance(scales)
        if iteration % CHECK_EVERY == 0 and (converged := _settled(earlier / row_scales, tolerance)):
            break
        if scales.amax() > WIDEST_SCALES * scales.amin():
            offsets = offsets - scales.log() / sharpness
            scales = torch.ones_like(scales)
            del affinities  # before the next is made, as each is as large as the logits
            affinities = Affinities(logits, offsets, 1 / sharpness)
            row_scales, sums = affinities.rebalance(scales)
    offsets = offsets - scales.log() / sharpness
    labels = torch.empty_like(log_sums, dtype=torch.long)
    for rows in row_tiles(logits):
        torch.argmax(logits[rows] - offsets, 1, out=labels[rows])
    return Assignment(labels, offsets, iteration + 1, converged)
