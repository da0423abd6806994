"""The colour chain as one Numba kernel. It works on planar float32 strips that stay in the L1 cache."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..colours import (
    AMOUNTS,
    BRIGHTNESS,
    CONTRAST,
    FLIP,
    HUE,
    LUMA,
    NEGLIGIBLE_SIGMAS,
    OPERATIONS,
    SATURATION,
    SIGMA,
    SLOTS,
    SOLARISE,
)
from ..lanes import blend_runs

Floats = NDArray[np.float32]
f32 = np.float32  # a bare literal would widen the arithmetic to float64
RED, GREEN, BLUE = (f32(weight) for weight in LUMA)
STRIP_PIXELS = 1024

kernel = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
inline = njit(inline="always")


@inline
def _clamp(value: Any) -> Any:
    return min(max(value, f32(0)), f32(1))


@inline
def _hue_ramp(sixths: Any) -> Any:
    sixths -= f32(6) * np.floor(sixths * f32(1 / 6))
    return _clamp(min(sixths, f32(4) - sixths))


@kernel
def _turn_hue(red: Floats, green: Floats, blue: Floats, turns: Any) -> None:
    for i in range(len(red)):
        r, g, b = red[i], green[i], blue[i]
        value = max(r, g, b)
        chroma = value - min(r, g, b)
        rise = g - b if value == r else (b - r + f32(2) * chroma if value == g else r - g + f32(4) * chroma)
        sixths = rise / max(chroma, f32(1e-12)) + f32(6) * turns
        red[i] = value - chroma * _hue_ramp(sixths + f32(5))
        green[i] = value - chroma * _hue_ramp(sixths + f32(3))
        blue[i] = value - chroma * _hue_ramp(sixths + f32(1))


@kernel
def _saturate(red: Floats, green: Floats, blue: Floats, amount: Any) -> None:
    for i in range(len(red)):
        r, g, b = red[i], green[i], blue[i]
        grey = (f32(1) - amount) * (RED * r + GREEN * g + BLUE * b)
        red[i], green[i], blue[i] = (
            _clamp(amount * r + grey),
            _clamp(amount * g + grey),
            _clamp(amount * b + grey),
        )


@kernel
def _apply_slots(
    planes: Floats, start: int, stop: int, row: Floats, first: int, last: int, mean: Any
) -> None:
    for slot in range(first, last):
        operation, amount = row[OPERATIONS + slot], row[AMOUNTS + slot]
        if operation == HUE:
            _turn_hue(planes[0, start:stop], planes[1, start:stop], planes[2, start:stop], amount)
        elif operation == SATURATION:
            _saturate(planes[0, start:stop], planes[1, start:stop], planes[2, start:stop], amount)
        elif operation in (BRIGHTNESS, CONTRAST):
            lift = (f32(1) - amount) * mean if operation == CONTRAST else f32(0)
            for channel in range(len(planes)):
                strip = planes[channel, start:stop]
                for i in range(len(strip)):
                    strip[i] = _clamp(amount * strip[i] + lift)


@kernel
def _luma_sum(planes: Floats, start: int, stop: int) -> float:
    """Of other bands than RGB, the sum of their mean."""
    total = 0.0
    for channel in range(len(planes)):
        strip, part = planes[channel, start:stop], f32(0)
        for i in range(len(strip)):
            part += strip[i]
        total += part * (LUMA[channel] if len(planes) == 3 else 1 / len(planes))
    return total


@kernel
def _unpack(pixels: NDArray[Any], unit: Any, planes: Floats, start: int, stop: int) -> None:
    channels = len(planes)
    packed = pixels[start * channels : stop * channels]
    if channels == 3:  # a stride known when compiling lets LLVM vectorise
        red, green, blue = planes[0, start:stop], planes[1, start:stop], planes[2, start:stop]
        for i in range(len(red)):
            red[i] = unit * f32(packed[3 * i])
            green[i] = unit * f32(packed[3 * i + 1])
            blue[i] = unit * f32(packed[3 * i + 2])
    else:
        for channel in range(channels):
            strip = planes[channel, start:stop]
            for i in range(len(strip)):
                strip[i] = unit * f32(packed[channels * i + channel])


@kernel
def _flip(planes: Floats, start: int, stop: int, line: Floats) -> None:
    last = np.uint64(len(line) - 1)
    for channel in range(len(planes)):
        for left in range(start, stop, len(line)):
            pixels = planes[channel, left:]
            for x in range(len(line)):
                line[x] = pixels[last - np.uint64(x)]
            for x in range(len(line)):
                pixels[x] = line[x]


@kernel
def _blur(planes: Floats, size: int, sigma: Any, radius: int, blurred: Floats) -> None:
    """Separable, with reflected borders."""
    radius = min(radius, int(NEGLIGIBLE_SIGMAS * sigma))
    shifts = np.arange(2 * radius + 1)
    weights = np.exp(-0.5 * ((shifts - radius) / sigma) ** 2).astype(np.float32)
    weights /= weights.sum()
    starts, pitch = np.empty_like(shifts), size + 2 * radius
    for channel in range(len(planes)):
        plane = planes[channel]
        for y in range(size):
            for tap in range(len(shifts)):
                starts[tap] = (size - 1 - abs(size - 1 - abs(y + tap - radius))) * size
            left = y * pitch + radius
            blend_runs(plane, starts, weights, size, blurred, left)
            for x in range(1, radius + 1):
                blurred[left - x] = blurred[left + x]
                blurred[left + size - 1 + x] = blurred[left + size - 1 - x]
        for y in range(size):
            blend_runs(blurred[y * pitch :], shifts, weights, size, plane, y * size)


@kernel
def _pack(planes: Floats, start: int, stop: int, fold: Any, gain: Floats, bias: Floats, out: Floats) -> None:
    """Solarise, normalise and interleave. min(x, fold − x) solarises at fold 1 and keeps x at fold 3."""
    channels = len(planes)
    packed = out[start * channels : stop * channels]
    if channels == 3:
        red, green, blue = planes[0, start:stop], planes[1, start:stop], planes[2, start:stop]
        gains, biases = (gain[0], gain[1], gain[2]), (bias[0], bias[1], bias[2])
        for i in range(len(red)):
            r, g, b = red[i], green[i], blue[i]
            packed[3 * i] = min(r, fold - r) * gains[0] + biases[0]
            packed[3 * i + 1] = min(g, fold - g) * gains[1] + biases[1]
            packed[3 * i + 2] = min(b, fold - b) * gains[2] + biases[2]
    else:
        for channel in range(channels):
            strip = planes[channel, start:stop]
            for i in range(len(strip)):
                packed[channels * i + channel] = (
                    min(strip[i], fold - strip[i]) * gain[channel] + bias[channel]
                )


@kernel
def colour_views(
    crops: NDArray[Any],
    rows: Floats,
    white: int,
    radius: int,
    gain: Floats,
    bias: Floats,
    out: Floats,
    first: int,
    last: int,
) -> None:
    """Colour crops[first:last] into `out`. Both are (views, size, size, channels)."""
    _, size, _, channels = crops.shape
    area, strip = size * size, max(STRIP_PIXELS // size, 1) * size
    planes, line = np.empty((channels, area), np.float32), np.empty(size, np.float32)
    blurred = np.empty(size * (size + 2 * radius), np.float32)
    for view in range(first, last):
        row, pixels, target = rows[view], crops[view].reshape(-1), out[view].reshape(-1)
        fold = f32(1) if row[SOLARISE] else f32(3)
        # Contrast needs the mean of what comes before it, which splits the chain into two sweeps.
        split = 0
        while split < SLOTS and row[OPERATIONS + split] != CONTRAST:
            split += 1
        luma = 0.0
        for start in range(0, area, strip):
            stop = min(start + strip, area)
            _unpack(pixels, f32(1 / white), planes, start, stop)
            if row[FLIP]:
                _flip(planes, start, stop, line)
            _apply_slots(planes, start, stop, row, 0, split, f32(0))
            if split < SLOTS:
                luma += _luma_sum(planes, start, stop)
        for start in range(0, area, strip):
            stop = min(start + strip, area)
            _apply_slots(planes, start, stop, row, split, SLOTS, f32(luma / area))
            if not row[SIGMA]:
                _pack(planes, start, stop, fold, gain, bias, target)
        if row[SIGMA]:
            _blur(planes, size, row[SIGMA], radius, blurred)
            _pack(planes, 0, area, fold, gain, bias, target)
