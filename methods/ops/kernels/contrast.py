"""InfoNCE as attention: logits are made a tile at a time, with a running maximum."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import tiled

LOWEST = tl.constexpr(tiled.LOWEST)
PROGRAMS_WANTED = 128  # a small batch alone would leave most multiprocessors idle, so the keys are split too
WIDEST_EMBEDDING = 256  # wider tiles overflow shared memory
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # it has no bfloat16, so tests round float32 alike


class Tile(NamedTuple):
    width: int
    rows: int  # that a program keeps
    step: int  # rows of the other matrix that it takes at a time
    warps: int = 4
    stages: int = 2


def tile_for(rows: Tensor) -> Tile:
    width = max(triton.next_power_of_2(rows.shape[1]), 16)
    if rows.dtype == torch.float64:
        return Tile(width, 16, 16, stages=1)
    return Tile(width, 64, 32) if width <= 128 else Tile(width, 32, 16)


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
def _lengths(rows):
    return tl.maximum(tl.sqrt(tl.sum(rows * rows, 1)), 1e-12)[:, None]


@triton.jit
def _half(values):
    if INTERPRETED:
        bits = (values.to(tl.int32, bitcast=True) + 0x8000) >> 16 << 16
        rounded = bits.to(tl.float32, bitcast=True)
    else:
        rounded = values.to(tl.bfloat16)
    return rounded


@triton.jit
def _product(left, right):
    """Float32 goes through the tensor cores as two bfloat16 halves, which keep five digits.

    TF32 keeps three, which dividing by the temperature would magnify.
    """
    if left.dtype == tl.float32:
        left_high = _half(left)
        right_high = _half(right)
        left_low = _half(left - left_high)
        right_low = _half(right - right_high)
        product = tl.dot(left_high, right_high, tl.dot(left_high, right_low, tl.dot(left_low, right_high)))
    else:
        product = tl.dot(left, right, input_precision="ieee", out_dtype=left.dtype)
    return product


@triton.jit
def attend_kernel(
    queries,
    keys,
    query_ids,
    key_ids,
    log_sums,
    means,
    count,
    key_count,
    width,
    own,
    share,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """One block of queries, scaled to LENGTH if that is given, against one share of the keys."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(1)
    query = _load_rows(queries, rows, count, width, WIDTH)
    if LENGTH is not None:
        query *= tl.full((), LENGTH, query.dtype) / _lengths(query)
    peak = tl.full((ROWS,), LOWEST, query.dtype)
    total = tl.zeros((ROWS,), query.dtype)
    weighted = tl.zeros((ROWS, WIDTH), query.dtype)
    for start in range(0, share, STEP):
        columns = part * share + start + tl.arange(0, STEP)
        key = _load_rows(keys, columns, key_count, width, WIDTH)
        counted = (columns < key_count)[None, :] & (columns[None, :] != rows[:, None] + own)
        if key_ids is not None:
            counted &= (
                tl.load(query_ids + rows, rows < count)[:, None]
                != tl.load(key_ids + columns, columns < key_count)[None, :]
            )
        logits = tl.where(counted, _product(query, tl.trans(key)), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shrink = tl.exp(peak - new_peak)
        weights = tl.exp(logits - new_peak[:, None])
        total = total * shrink + tl.sum(weights, 1)
        weighted = weighted * shrink[:, None] + _product(weights, key)
        peak = new_peak
    total = tl.maximum(total, 1.0)  # below 1 only where no key counted, and then the peak is LOWEST
    tl.store(log_sums + part * count + rows, peak + tl.log(total), rows < count)
    _store_rows(means + part.to(tl.int64) * count * width, rows, count, width, weighted / total[:, None], WIDTH)


@triton.jit
def queue_loss_kernel(
    queries,
    keys,
    log_sums,
    means,
    losses,
    gradient,
    count,
    parts,
    width,
    SHARPNESS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Joins one query's shares of the queue with its own key, and goes back through its normalisation."""
    row = tl.program_id(0) + tl.arange(0, 1)
    part = tl.arange(0, PARTS)
    query = _load_rows(queries, row, count, width, WIDTH)
    key = _load_rows(keys, row, count, width, WIDTH)
    sharpness = tl.full((), SHARPNESS, query.dtype)
    length = _lengths(query)
    query = query / length
    key = key / _lengths(key)
    positive = sharpness * tl.sum(query * key)
    logs = tl.load(log_sums + part * count + tl.program_id(0), part < parts, other=LOWEST)
    peak = tl.maximum(tl.max(logs), positive)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights) + tl.exp(positive - peak)
    others = _load_rows(means, part * count + tl.program_id(0), parts * count, width, WIDTH)
    pull = tl.sum(weights[:, None] * (others - key), 0)[None, :] / total
    tl.store(losses + tl.program_id(0), peak + tl.log(total) - positive)
    _store_rows(gradient, row, count, width, (pull - query * tl.sum(pull * query)) * sharpness / length / count, WIDTH)


@triton.jit
def key_gradient_kernel(
    queries,
    keys,
    log_sums,
    upstream,
    out,
    count,
    key_count,
    width,
    own,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    key = _load_rows(keys, columns, key_count, width, WIDTH)
    gradient = tl.zeros((ROWS, WIDTH), key.dtype)
    for start in range(0, count, STEP):
        rows = start + tl.arange(0, STEP)
        query = _load_rows(queries, rows, count, width, WIDTH)
        logits = _product(key, tl.trans(query)) - tl.load(log_sums + rows, rows < count, other=0.0)[None, :]
        weights = tl.exp(tl.where(columns[:, None] != rows[None, :] + own, logits, -float("inf")))
        gradient += _product(weights * tl.load(upstream + rows, rows < count, other=0.0)[None, :], query)
    _store_rows(out, columns, key_count, width, gradient, WIDTH)


def _fits(keys: Tensor) -> bool:
    return keys.shape[1] <= WIDEST_EMBEDDING and len(keys) > 0


def _attend_in_parts(
    queries: Tensor, keys: Tensor, own: int | None, length: float | None, ids: tiled.Ids = None
) -> tuple[Tensor, Tensor]:
    count, width = queries.shape
    key_count = len(keys)
    tile = tile_for(queries)
    blocks = math.ceil(count / tile.rows)
    parts_wanted = math.ceil(PROGRAMS_WANTED / blocks)
    share = tile.step * math.ceil(key_count / (tile.step * parts_wanted))  # keys in a part: a whole number of steps
    parts = math.ceil(key_count / share)
    log_sums = queries.new_empty(parts, count)
    means = queries.new_empty(parts, count, width)
    own = -count if own is None else own  # a diagonal that misses the matrix
    arguments = (
        queries,
        keys,
        *(ids or (None, None)),
        log_sums,
        means,
        count,
        key_count,
        width,
        own,
        share,
        length,
        *tile[:3],
    )
    attend_kernel[blocks, parts](*arguments, num_warps=tile.warps, num_stages=tile.stages)
    return log_sums, means


def attend(queries: Tensor, keys: Tensor, own: int | None) -> tuple[Tensor, Tensor]:
    if not _fits(keys):
        return tiled.attend(queries, keys, own)
    log_sums, means = _attend_in_parts(queries, keys, own, None)
    if len(means) == 1:
        return log_sums[0], means[0]
    return log_sums.logsumexp(0), means.mul_(log_sums.softmax(0)[..., None]).sum(0)


def queue_loss(
    queries: Tensor, keys: Tensor, negatives: Tensor, temperature: float, ids: tiled.Ids
) -> tuple[Tensor, Tensor]:
    """Two launches: at the usual sizes, launching takes longer than the arithmetic."""
    if not _fits(negatives):
        return tiled.queue_loss(queries, keys, negatives, temperature, ids)
    log_sums, means = _attend_in_parts(queries, negatives, None, 1 / temperature, ids)
    parts, count, width = means.shape
    losses = queries.new_empty(count)
    gradient = torch.empty_like(queries)
    sizes = count, parts, width, 1 / temperature, 1 << (width - 1).bit_length(), 1 << (parts - 1).bit_length()
    queue_loss_kernel[(count,)](queries, keys, log_sums, means, losses, gradient, *sizes)
    return losses.mean(), gradient


def key_gradient(queries: Tensor, keys: Tensor, own: int | None, log_sums: Tensor, upstream: Tensor) -> Tensor:
    if not _fits(keys):
        return tiled.key_gradient(queries, keys, own, log_sums, upstream)
    count, width = queries.shape
    tile = tile_for(queries)
    out = torch.empty_like(keys)
    own = -count if own is None else own
    arguments = queries, keys, log_sums, upstream, out, count, len(keys), width, own, *tile[:3]
    key_gradient_kernel[(triton.cdiv(len(keys), tile.rows),)](*arguments, num_warps=tile.warps, num_stages=tile.stages)
    return out
