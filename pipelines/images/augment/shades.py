"""The colour operations of the Numba kernel, in place on a float32 strip of (rows, channels, pitch)."""

from collections.abc import Iterator

import numpy as np

from ..colours import LUMA
from ..simd import Memory, Sum, loop, vector_code
from ..vectors import Vector

LANES = 16  # a pitch is a multiple of this


def _runs(size: Vector, pitch: Vector, channels: Vector | int) -> Iterator[Vector]:
    """The position of the first channel of each LANES pixels."""
    for row in loop(size, pitch * channels):
        for x in loop(pitch, LANES):
            yield row + x


def _load_rgb(strip: Memory, at: Vector, pitch: Vector) -> list[Vector]:
    return [strip.load(at + pitch * channel, LANES) for channel in range(3)]


@vector_code
def scale(strip: Memory, size: Vector, amount: Vector, lift: Vector) -> None:
    """Brightness, or contrast."""
    for at in loop(size, LANES):
        strip.store(at, (strip.load(at, LANES) * amount + lift).clip(0, 1))


@vector_code
def solarise(strip: Memory, size: Vector) -> None:
    for at in loop(size, LANES):
        values = strip.load(at, LANES)
        strip.store(at, values.minimum(values.full_like(1) - values))


@vector_code
def channel_sum(strip: Memory, size: Vector, pitch: Vector, channels: Vector, channel: Vector) -> Vector:
    lanes = Sum(strip.builder, LANES)
    for at in _runs(size, pitch, channels):
        lanes.add(strip.load(at + pitch * channel, LANES))
    return lanes.total.sum()


@vector_code
def saturate(strip: Memory, size: Vector, pitch: Vector, amount: Vector) -> None:
    shares = (amount.full_like(1) - amount)[np.zeros(3, int)] * LUMA
    for at in _runs(size, pitch, 3):
        red, green, blue = colours = _load_rgb(strip, at, pitch)
        grey = red * shares[0] + green * shares[1] + blue * shares[2]
        for channel, values in enumerate(colours):
            strip.store(at + pitch * channel, (values * amount + grey).clip(0, 1))


@vector_code
def turn_hue(strip: Memory, size: Vector, pitch: Vector, thirds: Vector, sixths: Vector) -> None:
    """By 0, 1 or 2 thirds of a turn, which only exchange the channels, and by up to a sixth either way.

    Such a small turn keeps a pixel's largest and least values, and moves its middle one by `sixths` times their
    difference. If that takes it past one of them, that one's channel moves by what is left. So no division is needed.
    """
    targets = [thirds + channel for channel in range(3)]
    offsets = [pitch * target.where("<", 3, target, target - 3) for target in targets]
    for at in _runs(size, pitch, 3):
        red, green, blue = colours = _load_rgb(strip, at, pitch)
        lower = red.minimum(green)
        upper = red.maximum(green)
        least = lower.minimum(blue)
        most = upper.maximum(blue)
        middle = blue.clip(lower, upper)
        move = (most - least) * sixths
        for channel, values in enumerate(colours):
            following = colours[(channel + 1) % 3]
            preceding = colours[channel - 1]
            base = following.where(">", preceding, middle + move, middle - move)
            strip.store(at + offsets[channel], (values * 2 - base).clip(least, most))
