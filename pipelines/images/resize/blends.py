"""The inner loops of the resize on the CPU."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..simd import Memory, Sum, blocks, cases, loop, vector_code
from ..vectors import Vector, concatenate

ROWS = 4
BANDS = 4  # channels blended at once
LANES = 32
TAP_COUNTS = range(2, 7)  # each gets an unrolled loop, but for the last, which stands for all other counts
ROWS_AHEAD = 3  # by which prefetching leads the last tap


def _tap_cases(count: Vector) -> Iterator[int]:
    return cases(count.where("<", TAP_COUNTS[0], TAP_COUNTS[-1], count), TAP_COUNTS)


def _taps(case: int, count: Vector) -> Iterable[Vector | int]:
    return loop(count) if case == TAP_COUNTS[-1] else range(case)


def _lane_cases(length: Vector) -> Iterator[int]:
    """A run that is too short for a whole vector is taken value by value."""
    for is_long in cases(length - (LANES - 1), range(2)):
        yield LANES if is_long else 1


@vector_code
def blend_rows(
    picture: Memory, start: Vector, pitch: Vector, weights: Memory, taps: Vector, out: Memory, length: Vector
) -> None:
    """out[i] = Σ weights[t] × picture[start + t × pitch + i], for i below `length`."""
    for lanes in _lane_cases(length):
        for case in _tap_cases(taps) if lanes > 1 else TAP_COUNTS[-1:]:
            for i in blocks(length, lanes):
                picture.prefetch(start + pitch * (taps + ROWS_AHEAD) + i)
                blend = Sum(out.builder, lanes)
                for tap in _taps(case, taps):
                    blend.add(picture.load(start + pitch * tap + i, lanes).astype(np.float32) * weights.load(tap, 1))
                out.store(i, blend.total)


@vector_code
def blend_columns(
    rows: Memory,
    pitch: Vector,
    starts: Memory,
    channels: Vector,
    weights: Memory,
    reach: Vector,
    taps: Vector,
    out: Memory,
    out_pitch: Vector,
    width: Vector,
) -> None:
    """BANDS channels of ROWS rows, two rows to a register. `weights` is (width, reach), and 0 beyond `taps`."""
    for case in _tap_cases(taps):
        for x in loop(width):
            start = starts.load(x, 1)
            blends = {row: Sum(out.builder, 2 * BANDS) for row in range(0, ROWS, 2)}
            for tap in _taps(case, taps):
                weight = weights.load(x * reach + tap, 1)
                for row, blend in blends.items():
                    at = start + channels * tap + pitch * row
                    blend.add(concatenate(rows.load(at, BANDS), rows.load(at + pitch, BANDS)) * weight)
            for row, blend in blends.items():
                out.store(x * channels + out_pitch * row, blend.total[:BANDS])
                out.store(x * channels + out_pitch * (row + 1), blend.total[BANDS:])


@vector_code
def round_run(exact: Memory, out: Memory, length: Vector) -> None:
    for lanes in _lane_cases(length):
        for i in blocks(length, lanes):
            rounded = (exact.load(i, lanes) + 0.5).astype(np.int32)
            out.store(i, rounded.clip(0, np.iinfo(out.dtype).max))  # the clip lets LLVM use packing instructions
