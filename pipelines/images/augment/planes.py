"""Between interleaved pixels and the Numba kernel's float32 strips, which are (rows, channels, pitch)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.jit import inner_kernel
from ..simd import CACHE_LINE, Memory, blocks, cases, prefetch_run, vector_code
from ..vectors import Vector, concatenate
from .orient import mirrorings
from .shades import LANES

Floats = NDArray[np.float32]
PIXELS = 8  # that are shuffled together, as an AVX2 register holds
ROWS_AHEAD = 4  # by which prefetching leads the loads
VALUES_AHEAD = 1024  # and the stores


def _separated(pixels: Memory, start: Vector, step: int) -> list[Vector]:
    """The red, green and blue of PIXELS pixels, which a `step` of -1 mirrors.

    Four pixels are loaded into each half of a register, so that one byte shuffle both picks and widens a channel.
    """
    halves = [pixels.load(start, 16), pixels.load(start + 8, 16)]
    reds = np.array([[0, 3, 6, 9], [4, 7, 10, 13]])[::step, ::step] + np.array([[0], [16]])
    packed = concatenate(*halves[::step])
    padded = concatenate(packed, packed.full_like(0))
    lanes = np.full((3, PIXELS, 4 // pixels.dtype.itemsize), len(packed))
    lanes[..., 0] = reds.ravel() + np.arange(3)[:, None]
    return [padded[each.ravel()].view(np.int32).astype(np.float32) for each in lanes]


@vector_code
def _unpack_rgb(pixels: Memory, width: Vector, level: Vector, mirrors: Vector, line: Memory, pitch: Vector) -> None:
    for is_mirrored in cases(mirrors, range(2)):
        for x in blocks(width, PIXELS):
            place = width - PIXELS - x if is_mirrored else x
            for channel, values in enumerate(_separated(pixels, x * 3, -1 if is_mirrored else 1)):
                line.store(place + pitch * channel, values * level)


def _interleaved(line: Memory, at: Vector, pitch: Vector, gain: Vector, bias: Vector) -> Vector:
    """PIXELS pixels, normalised. One shuffle puts a channel's values in their final lanes, and blends do the rest."""
    colours = []
    for channel in range(3):
        final_lanes = (3 * np.arange(PIXELS) + channel) % PIXELS
        values = line.load(at + pitch * channel, PIXELS)[np.argsort(final_lanes)]
        colours.append(values.multiply_add(gain[channel], bias[channel]))
    places = np.arange(3 * PIXELS)
    return concatenate(*colours)[places % 3 * PIXELS + places % PIXELS]


@vector_code
def _pack_rgb(
    line: Memory, width: Vector, pitch: Vector, gain: Memory, bias: Memory, out: Memory, whole_lines: Vector
) -> None:
    gains = gain.load(0, 3)
    biases = bias.load(0, 3)
    for streams in cases(whole_lines, range(2)):
        for x in blocks(width, LANES):
            packed = concatenate(*(_interleaved(line, x + half, pitch, gains, biases) for half in (0, PIXELS)))
            for first in range(0, len(packed), LANES):
                at = x * 3 + first
                if streams:
                    out.stream(at, packed[first : first + LANES])
                else:
                    out.prefetch(at + VALUES_AHEAD)
                    out.store(at, packed[first : first + LANES])


@inner_kernel
def unpack(pixels: NDArray[Any], level: np.float32, row: Floats, top: int, strip: Floats) -> None:
    """Fill the strip from the view's row `top` on. The padding is black, and so adds nothing to the luma."""
    height, width, channels = pixels.shape
    pitch = strip.shape[2]
    mirrors, upends = mirrorings(row)
    ahead = (-ROWS_AHEAD if upends else ROWS_AHEAD) * width * channels
    last = np.uint64(width - 1)
    for y in range(len(strip)):
        source = pixels[height - 1 - top - y if upends else top + y]
        prefetch_run(source, ahead, source.size)
        for channel in range(channels if width < pitch else 0):
            for x in range(pitch - LANES, pitch):
                strip[y, channel, np.uint64(x)] = 0
        if channels == 3 and width >= PIXELS:
            _unpack_rgb(source, width, level, mirrors, strip[y], pitch)
            continue
        for channel in range(channels):
            line = strip[y, channel]
            for x in range(width):
                line[last - np.uint64(x) if mirrors else np.uint64(x)] = level * np.float32(source[x, channel])


@inner_kernel
def pack(strip: Floats, gain: Floats, bias: Floats, out: Floats) -> None:
    """Normalise the strip into `out`, which is (rows, width, channels)."""
    rows, width, channels = out.shape
    pitch = strip.shape[2]
    whole_lines = width == pitch and out.ctypes.data % CACHE_LINE == 0
    for y in range(rows):
        if channels == 3 and width >= LANES:
            _pack_rgb(strip[y], width, pitch, gain, bias, out[y], whole_lines)
            continue
        for channel in range(channels):
            for x in range(width):
                out[y, x, channel] = strip[y, channel, x] * gain[channel] + bias[channel]
