"""The fused operations in Triton. `tiled.py` has the same functions in torch, and documents them."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiled

LOWEST = tl.constexpr(tiled.LOWEST)
PROGRAMS_WANTED = 256  # a small batch alone would leave most multiprocessors idle, so the keys are split too
WIDEST_EMBEDDING = 256  # wider tiles overflow shared memory
SUM_TILE = 16, 256
ROW_BLOCK = 1024


@triton.jit
def _load_rows(matrix, rows, count, width, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    wanted = (rows < count)[:, None] & (columns < width)
    return tl.load(matrix + rows.to(tl.int64)[:, None] * width + columns, wanted, other=0.0)


@triton.jit
def _store_rows(matrix, rows, count, width, values, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    wanted = (rows < count)[:, None] & (columns < width)
    tl.store(matrix + rows.to(tl.int64)[:, None] * width + columns, values, wanted)


@triton.jit
def _product(left, right):
    # Plain TF32 keeps three digits, which dividing by the temperature would magnify.
    return tl.dot(left, right, input_precision="tf32x3" if left.dtype == tl.float32 else "ieee", out_dtype=left.dtype)


@triton.jit
def attend_kernel(
    queries, keys, log_sums, means, count, key_count, width, own, share, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """One block of queries against one share of the keys, with a running maximum."""
    rows, part = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    query = _load_rows(queries, rows, count, width, WIDTH)
    peak, total = tl.full((BLOCK,), LOWEST, query.dtype), tl.zeros((BLOCK,), query.dtype)
    weighted = tl.zeros((BLOCK, WIDTH), query.dtype)
    for start in range(0, share, BLOCK):
        columns = part * share + start + tl.arange(0, BLOCK)
        key = _load_rows(keys, columns, key_count, width, WIDTH)
        counted = (columns < key_count)[None, :] & (columns[None, :] != rows[:, None] + own)
        logits = tl.where(counted, _product(query, tl.trans(key)), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shrink, weights = tl.exp(peak - new_peak), tl.exp(logits - new_peak[:, None])
        total = total * shrink + tl.sum(weights, 1)
        weighted = weighted * shrink[:, None] + _product(weights, key)
        peak = new_peak
    total = tl.maximum(total, 1.0)  # below 1 only where no key counted, and then the peak is LOWEST
    tl.store(log_sums + part * count + rows, peak + tl.log(total), rows < count)
    _store_rows(means + part.to(tl.int64) * count * width, rows, count, width, weighted / total[:, None], WIDTH)


@triton.jit
def key_gradient_kernel(
    queries, keys, log_sums, upstream, out, count, key_count, width, own, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = _load_rows(keys, columns, key_count, width, WIDTH)
    gradient = tl.zeros((BLOCK, WIDTH), key.dtype)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        query = _load_rows(queries, rows, count, width, WIDTH)
        logits = _product(key, tl.trans(query)) - tl.load(log_sums + rows, rows < count, other=0.0)[None, :]
        weights = tl.exp(tl.where(columns[:, None] != rows[None, :] + own, logits, -float("inf")))
        gradient += _product(weights * tl.load(upstream + rows, rows < count, other=0.0)[None, :], query)
    _store_rows(out, columns, key_count, width, gradient, WIDTH)


def contrast_tile(width: int) -> tuple[int, int]:
    """The padded width, and the rows in a block."""
    padded = max(triton.next_power_of_2(width), 16)
    return padded, 32 if padded <= 128 else 16


def attend(queries: Tensor, keys: Tensor, own: int | None) -> tuple[Tensor, Tensor]:
    count, width = queries.shape
    if width > WIDEST_EMBEDDING or not len(keys):
        return tiled.attend(queries, keys, own)
    padded, block = contrast_tile(width)
    row_blocks = triton.cdiv(count, block)
    share = block * triton.cdiv(triton.cdiv(len(keys), block), triton.cdiv(PROGRAMS_WANTED, row_blocks))
    parts = triton.cdiv(len(keys), share)
    log_sums, means = queries.new_empty(parts, count), queries.new_empty(parts, count, width)
    own = -count if own is None else own  # a diagonal that misses the matrix
    attend_kernel[row_blocks, parts](
        queries, keys, log_sums, means, count, len(keys), width, own, share, padded, block, num_stages=2
    )
    return log_sums.logsumexp(0), means.mul_(log_sums.softmax(0)[..., None]).sum(0)


def key_gradient(queries: Tensor, keys: Tensor, own: int | None, log_sums: Tensor, upstream: Tensor) -> Tensor:
    count, width = queries.shape
    if width > WIDEST_EMBEDDING or not len(keys):
        return tiled.key_gradient(queries, keys, own, log_sums, upstream)
    padded, block = contrast_tile(width)
    out, own = torch.empty_like(keys), -count if own is None else own
    key_gradient_kernel[(triton.cdiv(len(keys), block),)](
        queries, keys, log_sums, upstream, out, count, len(keys), width, own, padded, block, num_stages=2
    )
    return out


@triton.jit
def _shifted_scores(scores, column_peaks, rows, columns, count, width):
    inside = (rows < count) & (columns < width)
    values = tl.load(scores + rows.to(tl.int64) * width + columns, inside, other=-float("inf"))
    return values - tl.load(column_peaks + columns, columns < width, other=0.0)


@triton.jit
def _affinities(scores, column_peaks, row_peaks, sharpness, rows, columns, count, width):
    shifted = _shifted_scores(scores, column_peaks, rows, columns, count, width)
    return tl.exp((shifted - tl.load(row_peaks + rows, rows < count, other=0.0)) * tl.load(sharpness))


@triton.jit
def row_peaks_kernel(scores, column_peaks, out, count, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    peaks = tl.full((BLOCK,), LOWEST, out.dtype.element_ty)
    for start in range(0, width, BLOCK):
        peaks = tl.maximum(peaks, _shifted_scores(scores, column_peaks, row, start + tl.arange(0, BLOCK), count, width))
    tl.store(out + row, tl.max(peaks, 0))


@triton.jit
def sums_kernel(
    scores,
    column_peaks,
    row_peaks,
    sharpness,
    scales,
    out,
    count,
    width,
    DOWN: tl.constexpr,
    KEPT: tl.constexpr,
    SUMMED: tl.constexpr,
):
    """The scaled sums of KEPT rows, or, DOWN, of KEPT columns."""
    kept = tl.program_id(0) * KEPT + tl.arange(0, KEPT)
    length = count if DOWN else width
    totals = tl.zeros((KEPT, SUMMED), out.dtype.element_ty)
    for start in range(0, length, SUMMED):
        summed = start + tl.arange(0, SUMMED)
        rows = summed[None, :] if DOWN else kept[:, None]
        columns = kept[:, None] if DOWN else summed[None, :]
        values = _affinities(scores, column_peaks, row_peaks, sharpness, rows, columns, count, width)
        totals += values * tl.load(scales + summed, summed < length, other=0.0)[None, :]
    tl.store(out + kept, tl.sum(totals, 1), kept < (width if DOWN else count))


@triton.jit
def codes_kernel(scores, column_peaks, row_peaks, sharpness, scales, sums, out, count, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = _affinities(scores, column_peaks, row_peaks, sharpness, row, columns, count, width)
    values *= tl.load(scales + columns, columns < width, other=0.0) / tl.load(sums + row)
    tl.store(out + row.to(tl.int64) * width + columns, values, columns < width)


class Affinities:
    """Never stored: on a GPU, computing an exponential again is cheaper than writing it."""

    def __init__(self, scores: Tensor, column_peaks: Tensor, epsilon: float) -> None:
        self._count, self._width = scores.shape
        self.row_peaks = scores.new_empty(self._count)
        row_peaks_kernel[(self._count,)](scores, column_peaks, self.row_peaks, *scores.shape, ROW_BLOCK)
        # A tensor, since Triton rounds a float argument to float32.
        self._matrix = scores, column_peaks, self.row_peaks, scores.new_full((1,), 1 / epsilon)

    def _sums(self, scales: Tensor, count: int, down: bool) -> Tensor:
        out = scales.new_empty(self._width if down else count)
        sums_kernel[(triton.cdiv(len(out), SUM_TILE[0]),)](
            *self._matrix, scales, out, count, self._width, down, *SUM_TILE
        )
        return out

    def column_sums(self, row_scales: Tensor) -> Tensor:
        return self._sums(row_scales, self._count, down=True)

    def rebalance(self, column_scales: Tensor) -> tuple[Tensor, Tensor]:
        row_scales = self._sums(column_scales, self._count, down=False).reciprocal_()
        return row_scales, self.column_sums(row_scales)

    def codes(self, column_scales: Tensor, count: int) -> Tensor:
        out, sums = column_scales.new_empty(count, self._width), self._sums(column_scales, count, down=False)
        grid = count, triton.cdiv(self._width, ROW_BLOCK)
        codes_kernel[grid](*self._matrix, column_scales, sums, out, count, self._width, ROW_BLOCK)
        return out


@triton.jit
def swapped_kernel(
    scores, codes, sharpness, losses, gradient, images, width, GLOBALS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    view, image, scale = row // images, row % images, tl.load(sharpness)
    peaks, totals = tl.full((BLOCK,), LOWEST, scale.dtype), tl.zeros((BLOCK,), scale.dtype)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(scores + row * width + columns, columns < width, other=-float("inf")) * scale
        new_peaks = tl.maximum(peaks, logits)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(logits - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks, 0)
    log_sum = peak + tl.log(tl.sum(totals * tl.exp(peaks - peak), 0))

    terms, entropies = tl.where(view < GLOBALS, GLOBALS - 1, GLOBALS), tl.zeros((BLOCK,), scale.dtype)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        log_shares = tl.load(scores + row * width + columns, columns < width, other=0.0) * scale - log_sum
        targets = tl.zeros((BLOCK,), scale.dtype)
        for other in tl.static_range(GLOBALS):
            wanted = (columns < width) & (view != other)
            targets += tl.load(codes + (other * images + image) * width + columns, wanted, other=0.0)
        entropies -= targets * log_shares
        tl.store(gradient + row * width + columns, terms * tl.exp(log_shares) - targets, columns < width)
    tl.store(losses + row, tl.sum(entropies, 0))


def swapped(scores: Tensor, codes: Tensor, temperature: float) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    views, images, width = scores.shape
    losses, gradient = scores.new_empty(views, images), torch.empty_like(scores)
    sharpness = scores.new_full((1,), 1 / temperature)
    swapped_kernel[(views * images,)](scores, codes, sharpness, losses, gradient, images, width, len(codes), ROW_BLOCK)
    return losses.sum(), gradient.mul_
