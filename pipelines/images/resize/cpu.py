"""The resize on the CPU: rows are blended first, then columns, four rows at a time and all in cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.jit import fast_kernel
from ..simd import add_weighted, blend_runs, store, zeros

ROWS = 4
BANDS = 4  # channels blended by one instruction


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
    tall = np.zeros(ROWS * pitch, np.float32)
    small = np.empty(ROWS * out_pitch, np.float32)
    starts = np.empty(row_weights.shape[1], np.int64)
    source = picture.reshape(-1)
    target = out.reshape(-1)

    for top in range(0, out_height, ROWS):
        rows = min(ROWS, out_height - top)
        for row in range(rows):
            y = top + row
            for tap in range(row_counts[y]):
                starts[tap] = ((tops[y] + tap) * width + left) * channels
            blend_runs(source, starts[: row_counts[y]], row_weights[y], run, tall, row * pitch)
        # The last, partial group of bands goes first, so that full groups overwrite its unused lanes.
        for band in range((channels - 1) // BANDS * BANDS, -1, -BANDS):
            for x in range(out_width):
                at = (lefts[x] - left) * channels + band
                a = zeros(BANDS)
                b = zeros(BANDS)
                c = zeros(BANDS)
                d = zeros(BANDS)
                for tap in range(taps):
                    weight = column_weights[x, tap]
                    a = add_weighted(a, weight, tall, at)
                    b = add_weighted(b, weight, tall, at + pitch)
                    c = add_weighted(c, weight, tall, at + 2 * pitch)
                    d = add_weighted(d, weight, tall, at + 3 * pitch)
                    at += channels
                at = x * channels + band
                store(small, at, a)
                store(small, at + out_pitch, b)
                store(small, at + 2 * out_pitch, c)
                store(small, at + 3 * out_pitch, d)
        for row in range(rows):
            exact = small[row * out_pitch :]
            rounded = target[(top + row) * out_run :]
            for i in range(out_run):
                rounded[i] = np.int32(exact[i] + np.float32(0.5))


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
