"""The fused operations in torch, a cache-sized tile at a time. `kernels.py` has the same functions in Triton."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

TILE_ROWS = 256
TILE_VALUES = 2**18
LOWEST = -1e30  # stands for −∞ where a difference of two would be NaN


def _spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def row_tiles(matrix: Tensor, width: int | None = None) -> Iterator[slice]:
    """Runs of rows that fill a tile: a cache-sized one on the CPU, and one worth a launch on a GPU."""
    values = TILE_VALUES if matrix.device.type == "cpu" else 256 * TILE_VALUES
    return _spans(len(matrix), max(values // (width or matrix.shape[1]), 1))


def _logit_tiles(queries: Tensor, keys: Tensor, own: int | None) -> Iterator[tuple[slice, slice, Tensor]]:
    scratch = queries.new_empty(TILE_VALUES)
    height = min(len(queries), TILE_ROWS)
    for rows in _spans(len(queries), height):
        for columns in _spans(len(keys), TILE_VALUES // height):
            shape = rows.stop - rows.start, columns.stop - columns.start
            logits = torch.mm(queries[rows], keys[columns].T, out=scratch[: shape[0] * shape[1]].view(shape))
            if own is not None:
                logits.diagonal(own + rows.start - columns.start).fill_(-torch.inf)
            yield rows, columns, logits


def attend(queries: Tensor, keys: Tensor, own: int | None) -> tuple[Tensor, Tensor]:
    """Each query's log Σ exp(q·k), and its gradient: the mean of the keys under the softmax."""
    peak, total = queries.new_full((len(queries), 1), LOWEST), queries.new_zeros(len(queries), 1)
    weighted = torch.zeros_like(queries)
    for rows, columns, logits in _logit_tiles(queries, keys, own):
        new_peak = torch.maximum(peak[rows], logits.amax(1, keepdim=True))
        shrink = (peak[rows] - new_peak).exp_()
        logits.sub_(new_peak).exp_()
        total[rows].mul_(shrink).add_(logits.sum(1, keepdim=True))
        weighted[rows].mul_(shrink).addmm_(logits, keys[columns])
        peak[rows] = new_peak
    return (peak + total.log())[:, 0], weighted / total.clamp_min(1)


def key_gradient(
    queries: Tensor, keys: Tensor, own: int | None, log_sums: Tensor, upstream: Tensor
) -> Tensor:
    gradient, weighted = torch.zeros_like(keys), queries * upstream[:, None]
    for rows, columns, logits in _logit_tiles(queries, keys, own):
        gradient[columns].addmm_(logits.sub_(log_sums[rows, None]).exp_().T, weighted[rows])
    return gradient


class Affinities:
    """exp((score − column's peak − row's peak) / ε), in which every row holds a 1. Stored once."""

    def __init__(self, scores: Tensor, column_peaks: Tensor, epsilon: float) -> None:
        self._values, self.row_peaks = _empty_like(scores), scores.new_empty(len(scores))
        for rows in row_tiles(scores):
            tile = torch.sub(scores[rows], column_peaks, out=self._values[rows])
            peaks = torch.amax(tile, 1, out=self.row_peaks[rows])
            tile.sub_(peaks[:, None]).mul_(1 / epsilon).exp_()

    def column_sums(self, row_scales: Tensor) -> Tensor:
        return (row_scales[None] @ self._values)[0]

    def rebalance(self, column_scales: Tensor) -> tuple[Tensor, Tensor]:
        """The scales that make each row sum to 1, and the column sums under them, in one pass over memory."""
        row_scales, sums = torch.empty_like(self.row_peaks), torch.zeros_like(column_scales)
        for rows in row_tiles(self._values):
            tile = self._values[rows]
            sums.addmv_(tile.T, torch.mv(tile, column_scales, out=row_scales[rows]).reciprocal_())
        return row_scales, sums

    def codes(self, column_scales: Tensor, count: int) -> Tensor:
        """The first `count` rows, each scaled to sum to 1. This uses the affinities up."""
        for rows in row_tiles(self._values[:count]):
            tile = self._values[rows].mul_(column_scales)
            tile.mul_(tile.sum(1, keepdim=True).reciprocal_())
        return self._values[:count]


def _empty_like(values: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return values.new_empty(values.shape)
    # NumPy asks for huge pages and torch does not. Faulting in small ones costs more than the arithmetic.
    return torch.from_numpy(np.empty(values.shape, values.detach().numpy().dtype))


def swapped(scores: Tensor, codes: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For each (view, image): the summed cross-entropy against the other views' codes, and its gradient in the logits."""
    losses, gradient = scores.new_empty(scores.shape[:2]), _empty_like(scores)
    for rows in row_tiles(scores[0]):
        all_codes = codes[:, rows].sum(0)
        logits = torch.empty_like(all_codes)
        for view in range(len(scores)):
            targets = all_codes - codes[view, rows] if view < len(codes) else all_codes
            terms = len(codes) - (view < len(codes))
            torch.mul(scores[view, rows], 1 / temperature, out=logits)
            tile = torch.log_softmax(logits, 1, out=gradient[view, rows])
            torch.sum(torch.mul(tile, targets, out=logits), 1, out=losses[view, rows])
            tile.exp_().mul_(terms).sub_(targets)
    return losses.neg_(), gradient
