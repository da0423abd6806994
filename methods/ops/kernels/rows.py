"""What the kernels that take one long row of logits share."""

import triton
import triton.language as tl

from .. import tiled

LOWEST = tl.constexpr(tiled.LOWEST)


@triton.jit
def row_log_sum(row, scale, shifts, width, SHIFTED: tl.constexpr, BLOCK: tl.constexpr):
    """log Σ exp(scale × row − shifts), in the type of `scale`. The shifts are read only if SHIFTED."""
    peaks = tl.full((BLOCK,), LOWEST, scale.dtype)
    totals = tl.zeros((BLOCK,), scale.dtype)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(row + columns, columns < width, other=-float("inf")).to(scale.dtype) * scale
        if SHIFTED:
            logits -= tl.load(shifts + columns, columns < width, other=0.0)
        new_peaks = tl.maximum(peaks, logits)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(logits - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks, 0)
    return peak + tl.log(tl.sum(totals * tl.exp(peaks - peak), 0))
