"""The fused operations in torch, with logits made a cache-sized tile at a time. `kernels.py` has them in Triton."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...buffers import Buffers

LOG2_E = math.log2(math.e)  # torch's exp2 is three times as fast as its exp on the CPU
_BUFFERS = Buffers(largest_kept=2**27)
TILE_ROWS = 1024
TILE_VALUES = 2**19
LOWEST = -1e30  # stands for −∞ where a difference of two would be NaN


def _spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def row_tiles(matrix: Tensor, width: int | None = None) -> Iterator[slice]:
    """Runs of rows that fill a tile: a cache-sized one on the CPU, and one worth a launch on a GPU."""
    values = TILE_VALUES * (2 if matrix.device.type == "cpu" else 128)
    return _spans(len(matrix), max(values // (width or matrix.shape[1]), 1))


def products(rows: Tensor, others: Tensor, bias: Tensor | None = None) -> Tensor:
    """rows @ others.T + bias. `others` should be the smaller matrix.

    On the CPU this is a 1×1 convolution, which goes to oneDNN. A plain product goes to MKL, at half the speed on AMD.
    """
    if rows.device.type != "cpu" or rows.dtype != torch.float32:
        return F.linear(rows, others, bias)
    return F.conv2d(rows[None, None].permute(0, 3, 1, 2), others[..., None, None], bias)[0, :, 0].T


def _logit_tiles(queries: Tensor, keys: Tensor, own: int | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """Logits in base 2."""
    height = min(len(queries), TILE_ROWS) or 1
    for rows in _spans(len(queries), height):
        scaled = queries[rows] * LOG2_E
        for columns in _spans(len(keys), min(TILE_VALUES // height, TILE_ROWS * 16)):
            logits = products(scaled, keys[columns])
            if own is not None:
                logits.diagonal(own + rows.start - columns.start).fill_(-torch.inf)
            yield rows, columns, logits


def attend(queries: Tensor, keys: Tensor, own: int | None) -> tuple[Tensor, Tensor]:
    """Each query's log Σ exp(q·k), and its gradient: the mean of the keys under the softmax."""
    peak, total = queries.new_full((len(queries), 1), LOWEST), queries.new_zeros(len(queries), 1)
    weighted = torch.zeros_like(queries)
    for rows, columns, logits in _logit_tiles(queries, keys, own):
        new_peak = torch.maximum(peak[rows], logits.amax(1, keepdim=True))
        shrink = (peak[rows] - new_peak).exp2_()
        logits.sub_(new_peak).exp2_()
        total[rows].mul_(shrink).add_(logits.sum(1, keepdim=True))
        weighted[rows].mul_(shrink).add_(products(logits, keys[columns].T))
        peak[rows] = new_peak
    return (peak / LOG2_E + total.log())[:, 0], weighted / total.clamp_min(1)


def key_gradient(queries: Tensor, keys: Tensor, own: int | None, log_sums: Tensor, upstream: Tensor) -> Tensor:
    gradient, weighted = torch.zeros_like(keys), queries * upstream[:, None]
    for rows, columns, logits in _logit_tiles(keys, queries, None if own is None else -own):
        gradient[rows] += products(logits.sub_(log_sums[columns], alpha=LOG2_E).exp2_(), weighted[columns].T)
    return gradient


class Affinities:
    """exp((score − column's peak − row's peak) / ε), in which every row holds a 1. Stored once."""

    def __init__(self, scores: Tensor, column_peaks: Tensor | None, epsilon: float) -> None:
        """Without `column_peaks`, nothing is shifted."""
        self._values, sharpness = _empty_like(scores), LOG2_E / epsilon
        if column_peaks is None:
            torch.mul(scores, sharpness, out=self._values).exp2_()
            self.row_peaks = scores.new_zeros(len(scores))
        else:
            peaks = torch.add(column_peaks * -sharpness, scores, alpha=sharpness, out=self._values).amax(
                1, keepdim=True
            )
            self._values.sub_(peaks).exp2_()
            self.row_peaks = peaks[:, 0] / sharpness

    def column_sums(self, row_scales: Tensor) -> Tensor:
        (shares, rest), (scales, rest_scales) = _in_shares(self._values), _in_shares(row_scales)
        return torch.bmm(scales[:, None], shares).sum((0, 1)).addmv_(rest.T, rest_scales)

    def row_sums(self, column_scales: Tensor) -> Tensor:
        shares, rest = _in_shares(self._values)
        return torch.cat(
            [torch.bmm(column_scales.expand(len(shares), 1, -1), shares.mT).view(-1), rest @ column_scales]
        )

    def codes(self, column_scales: Tensor, count: int) -> Tensor:
        """The first `count` rows, each scaled to sum to 1. This uses the affinities up."""
        codes = self._values[:count].mul_(column_scales)
        return codes.mul_(codes.sum(1, keepdim=True).reciprocal_())


def _in_shares(rows: Tensor) -> tuple[Tensor, Tensor]:
    """(shares, rows, …), and the rows left over.

    BLAS may run one matrix-vector product on one thread, but spreads a batch of them. Short sums also round less.
    """
    size = min(max(len(rows) // torch.get_num_threads(), 1), TILE_ROWS)
    whole = len(rows) // size * size
    return rows[:whole].unflatten(0, (-1, size)), rows[whole:]


def _empty_like(values: Tensor) -> Tensor:
    on_host = values.device.type == "cpu"
    return (
        _BUFFERS.take(tuple(values.shape), values.detach().numpy().dtype) if on_host else values.new_empty(values.shape)
    )


def swapped(scores: Tensor, codes: Tensor, temperature: float) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The summed cross-entropies against the other views' codes, and a function to call once for the gradient."""
    peaks, sharpness, all_codes = scores.amax(2, keepdim=True), LOG2_E / temperature, codes.sum(0)
    powers = torch.add(peaks * -sharpness, scores, alpha=sharpness, out=_empty_like(scores)).exp2_()
    sums = powers.sum(2, keepdim=True)
    terms = len(codes) - (torch.arange(len(scores), device=scores.device) < len(codes)).to(scores.dtype)[:, None, None]
    # Every view against every code, less each global view against its own.
    agreement = (
        sum(view.flatten() @ all_codes.flatten() for view in scores) - scores[: len(codes)].flatten() @ codes.flatten()
    )

    def gradient(scale: Tensor) -> Tensor:
        torch.addcmul(all_codes.mul_(-scale), powers, scale * terms / sums, out=powers)
        powers[: len(codes)].addcmul_(codes, scale)
        return powers

    return (terms * (peaks / temperature + sums.log())).sum() - agreement / temperature, gradient
