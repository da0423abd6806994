"""Sinkhorn in the log domain, with one launch and one pass over the scores for each iteration.

The plan is softmax(score / ε − offset) along each row. The first offsets make each column sum to 1, and an iteration
adds the logarithm of the plan's column sums to them. No such sum can fall below 1 / columns, so none vanishes.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....common.collectives import all_sum_, gather, ranks
from .. import tiled

LOWEST = tl.constexpr(tiled.LOWEST)
WIDEST_ROW = 16384  # a program holds a whole row in registers
COLUMN_TILE = (256, 16)
COLUMN_WARPS = 8
ROW_PROGRAMS = 512
VALUES_PER_WARP = 512


@triton.jit
def first_offsets_kernel(
    scores,
    state,
    count,
    ITERATIONS: tl.constexpr,
    SHARPNESS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Writes the offsets to the first row of `state`, and clears the rows in which later passes add up their sums."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sharpness = tl.full((), SHARPNESS, scores.dtype.element_ty)
    peaks = tl.full((ROWS, COLUMNS), LOWEST, sharpness.dtype)
    totals = tl.zeros((ROWS, COLUMNS), sharpness.dtype)
    for start in range(0, count, ROWS):
        rows = (start + tl.arange(0, ROWS))[:, None]
        wanted = (rows < count) & (columns < WIDTH)[None, :]
        logits = sharpness * tl.load(scores + rows.to(tl.int64) * WIDTH + columns[None, :], wanted, other=LOWEST)
        new_peaks = tl.maximum(peaks, logits)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(logits - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks, 0)
    total = tl.sum(totals * tl.exp(peaks - peak[None, :]), 0)
    tl.store(state + columns, peak + tl.log(tl.maximum(total, 1.0)), columns < WIDTH)
    for later in range(1, ITERATIONS):
        tl.store(state + later * WIDTH + columns, tl.zeros_like(peak), columns < WIDTH)


@triton.jit
def plan_kernel(scores, state, out, count, done, SHARPNESS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The plan after `done` iterations. It goes to `out`, or else its column sums go to `state`."""
    columns = tl.arange(0, BLOCK)
    wanted = columns < WIDTH
    sharpness = tl.full((), SHARPNESS, scores.dtype.element_ty)
    offsets = tl.load(state + columns, wanted, other=0.0)
    sums = tl.zeros((BLOCK,), sharpness.dtype)
    for earlier in range(1, done):
        offsets += tl.log(tl.load(state + earlier * WIDTH + columns, wanted, other=1.0))
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + columns
        logits = sharpness * tl.load(scores + at, wanted, other=LOWEST) - offsets
        shares = tl.exp(logits - tl.max(logits))
        shares *= 1 / tl.sum(shares)
        if out is None:
            sums += shares
        else:
            tl.store(out + at, shares, wanted)
    if out is None:
        tl.atomic_add(state + done * WIDTH + columns, sums, wanted, sem="relaxed")


def codes(scores: Tensor, epsilon: float, iterations: int, rows: int) -> Tensor:
    count, width = scores.shape
    shared = ranks() > 1
    state = scores.new_empty(iterations, width)
    block = 1 << (width - 1).bit_length()  # the next power of 2
    first_offsets_kernel[(math.ceil(width / COLUMN_TILE[1]),)](
        scores, state, count, iterations, 1 / epsilon, width, *COLUMN_TILE, num_warps=COLUMN_WARPS
    )
    if shared:
        torch.logsumexp(gather(state[:1]), 0, out=state[0])

    def plan(out: Tensor | None, count: int, done: int) -> None:
        warps = min(max(block // VALUES_PER_WARP, 1), 16)
        plan_kernel[(min(count, ROW_PROGRAMS),)](
            scores, state, out, count, done, 1 / epsilon, width, block, num_warps=warps
        )

    for done in range(1, iterations):
        plan(None, count, done)
        if shared:
            all_sum_(state[done])
    out = scores.new_empty(rows, width)
    plan(out, rows, iterations)
    return out
