"""The Gaussian blur of the Numba kernel: separable, with reflected borders, and two rows at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....common.jit import inner_kernel
from ..colours import NEGLIGIBLE_SIGMAS
from ..simd import Memory, cases, loop, vector_code
from ..vectors import Vector
from .shades import LANES

Floats = NDArray[np.float32]
UNROLLED_RADIUS = 7  # that of the usual largest σ, 2
BLURRED_ROWS = 2
MIRRORED = 8  # values at once


class Scratch(NamedTuple):
    """A thread's working space. All but the weights are (rows, channels, pitch)."""

    padded: Floats  # a view, with room above and below for the largest radius
    weights: Floats  # from the middle tap outwards, as far as the largest radius
    tall: Floats  # rows that are blurred downwards, with room to their left and right
    blurred: Floats


def _weigh(
    source: Memory,
    at: Vector,
    step: Vector | int,
    weights: Memory,
    radius: Vector,
    length: Vector,
    out: Memory,
    places: list[Vector],
) -> None:
    """Weigh the neighbours, `step` apart, of the run at `at` and of the next ones, and store each run at its place.

    Loads are the limit. With the taps unrolled, the weights stay in registers, and the runs share their neighbours.
    """
    runs = range(len(places))
    for unrolled in cases(radius, range(UNROLLED_RADIUS + 1)):
        near = [weights.load(tap, 1) for tap in range(unrolled + 1)]
        for x in loop(length, LANES):
            values = {tap: source.load(at + x + step * tap, LANES) for tap in range(-unrolled, unrolled + len(runs))}
            totals = [values[run] * near[0] for run in runs]
            for tap in range(1, unrolled + 1):
                for run in runs:
                    totals[run] += (values[run - tap] + values[run + tap]) * near[tap]
            for run in runs:
                out.store(places[run] + x, totals[run])
    for beyond in loop(radius - UNROLLED_RADIUS):
        far = beyond + UNROLLED_RADIUS + 1
        for x in loop(length, LANES):
            for run in runs:
                middle = at + x + step * run
                pair = source.load(middle - far * step, LANES) + source.load(middle + far * step, LANES)
                out.store(places[run] + x, out.load(places[run] + x, LANES) + pair * weights.load(far, 1))


@vector_code
def _blur_down(
    rows: Memory,
    at: Vector,
    step: Vector,
    weights: Memory,
    radius: Vector,
    length: Vector,
    out: Memory,
    place: Vector,
    out_step: Vector,
) -> None:
    _weigh(rows, at, step, weights, radius, length, out, [place + out_step * row for row in range(BLURRED_ROWS)])


@vector_code
def _blur_across(
    rows: Memory, at: Vector, weights: Memory, radius: Vector, length: Vector, out: Memory, place: Vector
) -> None:
    _weigh(rows, at, 1, weights, radius, length, out, [place])


@vector_code
def _reflect_ends(rows: Memory, first: Vector, last: Vector, radius: Vector) -> None:
    for done in loop(radius, MIRRORED):
        rows.store(first - done - MIRRORED, rows.load(first + done + 1, MIRRORED)[::-1])
        rows.store(last + done + 1, rows.load(last - done - MIRRORED, MIRRORED)[::-1])


@vector_code
def _copy_row(source: Memory, target: Memory, size: Vector) -> None:
    for at in loop(size, LANES):
        target.store(at, source.load(at, LANES))


@inner_kernel
def prepare_blur(scratch: Scratch, height: int, sigma: float) -> int:
    """Fill the weights, and reflect the view into the rows around it. Gives the radius."""
    padded, weights, _, _ = scratch
    top = len(weights) - 1
    bottom = top + height - 1
    radius = min(top, int(NEGLIGIBLE_SIGMAS * sigma + 0.5))
    weights[0] = 1
    total = 1.0
    for tap in range(1, radius + 1):
        weights[tap] = np.exp(-0.5 * (tap / sigma) ** 2)
        total += 2 * weights[tap]
        _copy_row(padded[top + tap], padded[top - tap], padded[0].size)
        _copy_row(padded[bottom - tap], padded[bottom + tap], padded[0].size)
    for tap in range(radius + 1):
        weights[tap] /= total
    return radius


@inner_kernel
def blur_rows(scratch: Scratch, y: int, width: int, radius: int) -> None:
    """Fill `scratch.blurred` from the view's row `y` on."""
    padded, weights, tall, blurred = scratch
    _, channels, pitch = padded.shape
    tall_pitch = tall.shape[2]
    margin = (tall_pitch - pitch) // 2
    row = padded[len(weights) - 1 + y]
    for channel in range(channels):
        place = channel * tall_pitch + margin
        _blur_down(row, channel * pitch, row.size, weights, radius, pitch, tall, place, tall[0].size)
    for line in range(BLURRED_ROWS * channels):
        first = line * tall_pitch + margin
        _reflect_ends(tall, first, first + width - 1, radius)
    for line in range(BLURRED_ROWS * channels):
        _blur_across(tall, line * tall_pitch + margin, weights, radius, pitch, blurred, line * pitch)
