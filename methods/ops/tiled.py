"""The fused operations in torch, with logits made a cache-sized tile at a time. `kernels/` has them in Triton."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations_with_replacement

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.buffers import Buffers
from ...common.devices import products

LOG2_E = math.log2(math.e)  # torch's exp2 is three times as fast as its exp on the CPU
_BUFFERS = Buffers(largest_kept=2**27)
TILE_ROWS = 1024
TILE_VALUES = 2**19
SQUARE_SIDE = 1024
KEPT_SQUARES = 36  # of 4 MiB: all those of a batch of 4,096. Keeping one saves a quarter of its arithmetic.
Ids = tuple[Tensor, Tensor] | None  # of the queries and of the keys; a query leaves out the keys that have its id
LOWEST = -1e30  # stands for −∞ where a difference of two would be NaN


class LazyLogits:
    """A linear layer's output, of which a tile of rows is computed when it is asked for."""

    def __init__(self, features: Tensor, weight: Tensor, bias: Tensor) -> None:
        self._features = features
        self._weight = weight
        self._bias = bias
        self.shape = torch.Size([len(features), len(weight)])
        self.device = features.device
        self.dtype = features.dtype

    def __len__(self) -> int:
        return len(self._features)

    def __getitem__(self, rows: slice) -> Tensor:
        return F.linear(self._features[rows], self._weight, self._bias)


Matrix = Tensor | LazyLogits


def _spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def row_tiles(matrix: Matrix, width: int | None = None) -> Iterator[slice]:
    """Runs of rows that fill a tile: a cache-sized one on the CPU, and one worth a launch on a GPU."""
    values = TILE_VALUES * (2 if matrix.device.type == "cpu" else 128)
    return _spans(len(matrix), 2 ** max(values // (width or matrix.shape[1]), 1).bit_length() // 2)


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


def attend(queries: Tensor, keys: Tensor, own: int | None, ids: Ids = None) -> tuple[Tensor, Tensor]:
    """Each query's log Σ exp(q·k), and its gradient: the mean of the keys under the softmax."""
    peak = queries.new_full((len(queries), 1), LOWEST)
    total = queries.new_zeros(len(queries), 1)
    weighted = torch.zeros_like(queries)
    for rows, columns, logits in _logit_tiles(queries, keys, own):
        if ids is not None:
            logits.masked_fill_(ids[0][rows, None] == ids[1][columns], -torch.inf)
        new_peak = torch.maximum(peak[rows], logits.amax(1, keepdim=True))
        shrink = (peak[rows] - new_peak).exp2_()
        logits.sub_(new_peak).exp2_()
        total[rows].mul_(shrink).add_(logits.sum(1, keepdim=True))
        weighted[rows].mul_(shrink).add_(products(logits, keys[columns].T))
        peak[rows] = new_peak
    return (peak / LOG2_E + total.log())[:, 0], weighted / total.clamp_min(1)


def queue_loss(queries: Tensor, keys: Tensor, negatives: Tensor, temperature: float, ids: Ids) -> tuple[Tensor, Tensor]:
    """MoCo's mean loss, and its gradient with respect to the queries as they were before normalisation."""
    lengths = queries.norm(dim=1, keepdim=True).clamp_min(1e-12)
    keys = F.normalize(keys)
    directions = queries / lengths
    log_sums, means = attend(directions / temperature, negatives, None, ids)
    margins = log_sums - (directions * keys).sum(1) / temperature
    pull = margins.sigmoid()[:, None] * (means - keys)
    along = (pull * directions).sum(1, keepdim=True)
    return -F.logsigmoid(-margins).mean(), (pull - directions * along) / (lengths * temperature * len(queries))


def key_gradient(queries: Tensor, keys: Tensor, own: int | None, log_sums: Tensor, upstream: Tensor) -> Tensor:
    gradient = torch.zeros_like(keys)
    weighted = queries * upstream[:, None]
    for rows, columns, logits in _logit_tiles(keys, queries, None if own is None else -own):
        gradient[rows] += products(logits.sub_(log_sums[columns], alpha=LOG2_E).exp2_(), weighted[columns].T)
    return gradient


def _upper_squares(rows: Tensor) -> Iterator[tuple[slice, slice]]:
    return combinations_with_replacement(_spans(len(rows), SQUARE_SIDE), 2)


def _mutual_powers(rows: Tensor, down: slice, across: slice) -> Tensor:
    """A square of exp(rows @ rows.T), whose diagonal is zero. Nothing guards against overflow."""
    powers = products(rows[down] * LOG2_E, rows[across]).exp2_()
    return powers.fill_diagonal_(0) if down == across else powers


def mutual_sums(rows: Tensor) -> tuple[Tensor, list[Tensor]]:
    """For each row i, Σ exp(rows[i] · rows[j]) over the other rows j; and the first squares, for the gradient."""
    sums = rows.new_zeros(len(rows))
    kept: list[Tensor] = []
    for down, across in _upper_squares(rows):
        powers = _mutual_powers(rows, down, across)
        sums[down] += powers.sum(1)
        if down != across:
            sums[across] += powers.sum(0)
        if len(kept) < KEPT_SQUARES:
            kept.append(powers)
    return sums, kept


def mutual_gradient(rows: Tensor, kept: Sequence[Tensor], upstream: Tensor) -> Tensor:
    """That of `mutual_sums`, given the gradient with respect to its sums."""
    gradient = torch.zeros_like(rows)
    for number, (down, across) in enumerate(_upper_squares(rows)):
        powers = kept[number] if number < len(kept) else _mutual_powers(rows, down, across)
        weights = (upstream[down, None] + upstream[across]).mul_(powers)
        gradient[down] += products(weights, rows[across].T)
        if down != across:
            gradient[across] += products(weights.T, rows[down].T)
    return gradient


class Affinities:
    """exp((score − column's peak − row's peak) / ε), stored once. Without `column_peaks`, nothing is shifted."""

    def __init__(self, scores: Matrix, column_peaks: Tensor | None, epsilon: float) -> None:
        self._values = _empty_like(scores)
        self._tiles = list(row_tiles(scores))
        sharpness = LOG2_E / epsilon
        peaks = self._values.new_zeros(len(scores), 1)
        for rows in self._tiles:
            if column_peaks is None:
                torch.mul(scores[rows], sharpness, out=self._values[rows]).exp2_()
            else:
                tile = torch.add(column_peaks * -sharpness, scores[rows], alpha=sharpness, out=self._values[rows])
                tile.sub_(torch.amax(tile, 1, True, out=peaks[rows])).exp2_()
        self.row_peaks = peaks[:, 0] / sharpness

    def _sweep(self) -> Iterator[tuple[slice, Tensor]]:
        """Each pass runs back over the last, and so starts in the cache.

        A tile comes as (threads, rows, columns): BLAS may run one matrix-vector product on one thread, but
        spreads a batch of them.
        """
        self._tiles.reverse()
        for rows in self._tiles:
            yield rows, self._values[rows].unflatten(0, (math.gcd(rows.stop - rows.start, torch.get_num_threads()), -1))

    def column_sums(self, row_scales: Tensor) -> Tensor:
        sums = [torch.bmm(row_scales[rows].view(len(tile), 1, -1), tile) for rows, tile in self._sweep()]
        return torch.cat(sums).sum((0, 1))

    def rebalance(self, column_scales: Tensor) -> tuple[Tensor, Tensor]:
        """The scales that make each row sum to 1, and the column sums under them, in one pass over memory."""
        row_scales = torch.empty_like(self.row_peaks)
        sums = []
        for rows, tile in self._sweep():
            own = torch.bmm(
                column_scales.expand(len(tile), 1, -1), tile.mT, out=row_scales[rows].view(len(tile), 1, -1)
            )
            sums.append(torch.bmm(own.reciprocal_(), tile))
        return row_scales, torch.cat(sums).sum((0, 1))

    def codes(self, column_scales: Tensor, count: int) -> Tensor:
        """The first `count` rows, each scaled to sum to 1. This uses the affinities up."""
        for rows, tile in self._sweep():
            if rows.start < count:
                tile.mul_(column_scales).mul_(tile.sum(2, keepdim=True).reciprocal_())
        return self._values[:count]


def _empty_like(values: Matrix) -> Tensor:
    if values.device.type == "cpu":
        return _BUFFERS.take(tuple(values.shape), str(values.dtype).removeprefix("torch."))
    return torch.empty(values.shape, dtype=values.dtype, device=values.device)


def swapped(scores: Tensor, codes: Tensor, temperature: float) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The summed cross-entropies against the other views' codes, and a function to call once for the gradient."""
    powers = _empty_like(scores)
    peaks, sums = scores.new_empty(2, *scores.shape[:2], 1)
    all_codes = codes.sum(0)
    sharpness = LOG2_E / temperature
    terms = len(codes) - (torch.arange(len(scores), device=scores.device) < len(codes)).to(scores.dtype)[:, None, None]
    agreement = scores.new_zeros(())
    for rows in row_tiles(scores[0]):
        for view, own in enumerate(scores[:, rows]):
            shift = torch.amax(own, 1, True, out=peaks[view, rows]) * -sharpness
            torch.sum(
                torch.add(shift, own, alpha=sharpness, out=powers[view, rows]).exp2_(), 1, True, out=sums[view, rows]
            )
            agreement += own.flatten() @ all_codes[rows].flatten()
            if view < len(codes):
                agreement -= own.flatten() @ codes[view, rows].flatten()

    def gradient(scale: Tensor) -> Tensor:
        torch.addcmul(all_codes.mul_(-scale), powers, scale * terms / sums, out=powers)
        powers[: len(codes)].addcmul_(codes, scale)
        return powers

    return (terms * (peaks / temperature + sums.log())).sum() - agreement / temperature, gradient
