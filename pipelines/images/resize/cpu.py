"""The resize on the CPU: rows are blended first, then columns, four rows at a time and all in cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.jit import fast_kernel
from .blends import BANDS, ROWS, blend_columns, blend_rows, round_run


@fast_kernel
def _filter_taps(
    start: float, length: float, limit: int, size: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]:
    """For each output position along an axis: its first input position, its tap count and its weights."""
    scale = np.float64(length) / size
    reach = max(scale, 1.0)
    firsts = np.empty(size, np.int64)
    counts = np.empty(size, np.int64)
    weights = np.zeros((size, int(2 * reach) + 2), np.float32)
    for i in range(size):
        centre = start + (i + 0.5) * scale
        first = min(max(int(centre - reach + 0.5), 0), limit - 1)
        count = max(min(int(centre + reach + 0.5), limit) - first, 1)
        total = 0.0
        for tap in range(count):
            weights[i, tap] = max(reach - abs(first + tap + 0.5 - centre), 1e-9)
            total += weights[i, tap]
        for tap in range(count):
            weights[i, tap] *= 1 / total
        firsts[i] = first
        counts[i] = count
    return firsts, counts, weights


@fast_kernel
def resize_box(picture: NDArray[Any], box: NDArray[np.float32], out: NDArray[Any]) -> None:
    """Fill `out` from the (left, top, width, height) box of `picture`. Both are contiguous and HWC."""
    height, width, channels = picture.shape
    out_height, out_width, _ = out.shape
    lefts, column_counts, column_weights = _filter_taps(box[0], box[2], width, out_width)
    tops, row_counts, row_weights = _filter_taps(box[1], box[3], height, out_height)
    taps = column_counts.max()
    left = lefts[0]
    run = (lefts[-1] + column_counts[-1] - left) * channels
    out_run = out_width * channels

    # The padding takes the reads of weightless taps and the writes of unused lanes.
    pitch = run + taps * channels + BANDS
    out_pitch = out_run + BANDS
    tall = np.zeros((ROWS, pitch), np.float32)
    small = np.empty((ROWS, out_pitch), np.float32)
    for x in range(out_width):
        lefts[x] = (lefts[x] - left) * channels
    reach = column_weights.shape[1]

    for top in range(0, out_height, ROWS):
        rows = min(ROWS, out_height - top)
        for row in range(rows):
            y = top + row
            start = (tops[y] * width + left) * channels
            blend_rows(picture, start, width * channels, row_weights[y], row_counts[y], tall[row], run)
        # The last, partial group of bands goes first, so that full groups overwrite its unused lanes.
        for band in range((channels - 1) // BANDS * BANDS, -1, -BANDS):
            blend_columns(
                tall[0, band:],
                pitch,
                lefts,
                channels,
                column_weights,
                reach,
                taps,
                small[0, band:],
                out_pitch,
                out_width,
            )
        for row in range(rows):
            round_run(small[row], out[top + row], out_run)


@fast_kernel
def resize_views(picture: NDArray[Any], boxes: NDArray[np.float32], out: NDArray[Any], place: int) -> None:
    """Fill one image's column of `out`, which is (views, images, height, width, channels)."""
    for view in range(len(boxes)):
        resize_box(picture, boxes[view], out[view, place])


@fast_kernel
def resize_stored(
    store: NDArray[Any], layout: NDArray[np.int64], boxes: NDArray[np.float32], out: NDArray[Any], first: int, stop: int
) -> None:
    """The same for a range of images that lie in one flat store, each at its (offset, height, width)."""
    channels = out.shape[4]
    for place in range(first, stop):
        offset, height, width = layout[place]
        picture = store[offset : offset + height * width * channels].reshape(height, width, channels)
        resize_views(picture, boxes[place], out, place)
