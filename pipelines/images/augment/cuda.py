"""The colour chain in Triton: four launches whatever the batch, and each view takes part only in those it needs.

A picture of other bands than RGB is treated as a run of grey pixels, one for each value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import colours

PIXELS_PER_PROGRAM = 1024
BLUR_TILE = 16, 128  # lines, and values along each

# Kernels can read only constexpr globals.
BRIGHTNESS, CONTRAST = tl.constexpr(colours.BRIGHTNESS), tl.constexpr(colours.CONTRAST)
SATURATION, HUE = tl.constexpr(colours.SATURATION), tl.constexpr(colours.HUE)
FLIP, SIGMA, SOLARISE = (tl.constexpr(colours.FLIP), tl.constexpr(colours.SIGMA), tl.constexpr(colours.SOLARISE))
OPERATIONS, AMOUNTS = tl.constexpr(colours.OPERATIONS), tl.constexpr(colours.AMOUNTS)
SLOTS, COLUMNS = tl.constexpr(colours.SLOTS), tl.constexpr(colours.COLUMNS)
RED, GREEN, BLUE = (tl.constexpr(weight) for weight in colours.LUMA)
NEGLIGIBLE_SIGMAS = tl.constexpr(colours.NEGLIGIBLE_SIGMAS)


@triton.jit
def _clamp(value):
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def _apply_slots(r, g, b, row, slots, mean):
    for slot in range(slots):
        operation, amount = tl.load(row + OPERATIONS + slot), tl.load(row + AMOUNTS + slot)
        if operation == HUE:
            value = tl.maximum(tl.maximum(r, g), b)
            chroma = value - tl.minimum(tl.minimum(r, g), b)
            rise = tl.where(value == r, g - b, tl.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
            sixths = rise / tl.maximum(chroma, 1e-12) + 6 * amount
            sixths -= 6 * tl.floor(sixths / 6)
            r = value - chroma * _clamp(2 - tl.abs(sixths - 3))
            g = value - chroma * _clamp(tl.abs(sixths - 2) - 1)
            b = value - chroma * _clamp(tl.abs(sixths - 4) - 1)
        elif operation > 0:
            luma = RED * r + GREEN * g + BLUE * b
            towards = tl.where(operation == SATURATION, luma, tl.where(operation == CONTRAST, mean, 0.0))
            lift = (1 - amount) * towards
            r, g, b = _clamp(amount * r + lift), _clamp(amount * g + lift), _clamp(amount * b + lift)
    return r, g, b


@triton.jit
def _contrast_slot(row):
    found = tl.full((), SLOTS, tl.int32)
    for slot in tl.static_range(SLOTS):
        found = tl.where(tl.load(row + OPERATIONS + slot) == CONTRAST, slot, found)
    return found


@triton.jit
def _load_pixels(crops, at, wanted, unit, CHANNELS: tl.constexpr):
    r = tl.load(crops + at, wanted, other=0).to(tl.float32) * unit
    g, b = r, r
    if CHANNELS == 3:
        g = tl.load(crops + at + 1, wanted, other=0).to(tl.float32) * unit
        b = tl.load(crops + at + 2, wanted, other=0).to(tl.float32) * unit
    return r, g, b


@triton.jit
def _finish(value, at, band, wanted, row, gain, bias, out):
    value = tl.where(tl.load(row + SOLARISE) > 0, tl.minimum(value, 1 - value), value)
    value = value * tl.load(gain + band) + tl.load(bias + band)
    tl.store(out + at, value.to(out.dtype.element_ty), wanted)


@triton.jit
def luma_kernel(crops, rows, sums, size, unit, CHANNELS: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr):
    """Each block's share of the mean that contrast blends towards."""
    view = tl.program_id(0).to(tl.int64)
    row, length = rows + view * COLUMNS, size * size * CHANNELS
    slots = _contrast_slot(row)
    if slots < SLOTS:
        at = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)) * STEP
        r, g, b = _load_pixels(crops + view * length, at, at < length, unit, CHANNELS)
        r, g, b = _apply_slots(r, g, b, row, slots, 0.0)
        luma = tl.sum(tl.where(at < length, RED * r + GREEN * g + BLUE * b, 0.0))
        tl.store(sums + view * tl.num_programs(1) + tl.program_id(1), luma * STEP / length)


@triton.jit
def shade_kernel(
    crops,
    rows,
    means,
    gain,
    bias,
    sharp,
    out,
    size,
    unit,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Flip and colour. A view that is to be blurred goes to `sharp`; any other is finished here."""
    view = tl.program_id(0).to(tl.int64)
    row, length = rows + view * COLUMNS, size * size * CHANNELS
    at = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)) * STEP
    wanted = at < length
    mirrored = at + (size - 1 - 2 * (at // CHANNELS % size)) * CHANNELS
    r, g, b = _load_pixels(
        crops + view * length, tl.where(tl.load(row + FLIP) > 0, mirrored, at), wanted, unit, CHANNELS
    )
    r, g, b = _apply_slots(r, g, b, row, SLOTS, tl.load(means + view))
    for channel in tl.static_range(STEP):
        value = r if channel == 0 else (g if channel == 1 else b)
        if tl.load(row + SIGMA) > 0:
            tl.store(sharp + view * length + at + channel, value, wanted)
        else:
            band = channel if STEP == CHANNELS else at % CHANNELS
            _finish(value, at + channel, band, wanted, row, gain, bias, out + view * length)


@triton.jit
def blur_kernel(
    source,
    rows,
    gain,
    bias,
    out,
    size,
    radius,
    CHANNELS: tl.constexpr,
    DOWN: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One direction of the blur, with reflected borders. The pass down also finishes the view."""
    view, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(size * CHANNELS, BLOCK)
    row, pitch = rows + view * COLUMNS, size * CHANNELS
    sigma = tl.load(row + SIGMA)
    if sigma > 0:
        line = (tl.program_id(1) // blocks * LINES + tl.arange(0, LINES))[:, None]
        along = (tl.program_id(1) % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
        at, wanted = line * pitch + along, (line < size) & (along < pitch)
        position = line if DOWN else along // CHANNELS
        reach = tl.minimum((sigma * NEGLIGIBLE_SIGMAS + 0.5).to(tl.int32), radius)
        total, weights = tl.zeros((LINES, BLOCK), tl.float32), tl.zeros((), tl.float32)
        source += view * size * pitch
        for shift in range(-reach, reach + 1):
            weight = tl.exp(-0.5 / (sigma * sigma) * shift * shift)
            moved = size - 1 - tl.abs(size - 1 - tl.abs(position + shift)) - position
            total += weight * tl.load(source + (at + moved * (pitch if DOWN else CHANNELS)), wanted, other=0)
            weights += weight
        out += view * size * pitch
        if DOWN:
            _finish(total * (1 / weights), at, along % CHANNELS, wanted, row, gain, bias, out)
        else:
            tl.store(out + at, total * (1 / weights), wanted)


def colour_views(
    crops: Tensor, rows: Tensor, white: int, radius: int | None, gain: Tensor, bias: Tensor, dtype: torch.dtype
) -> Tensor:
    """Colour `crops` (views, size, size, channels). `radius` is None where the recipe never blurs."""
    views, size, _, channels = crops.shape
    length, step, block = size * size * channels, 3 if channels == 3 else 1, PIXELS_PER_PROGRAM
    grid = views, triton.cdiv(length, step * block)
    sums = rows.new_zeros(grid)
    luma_kernel[grid](crops, rows, sums, size, 1 / white, channels, step, block)

    out = torch.empty_like(crops, dtype=dtype)
    sharp = rows.new_empty(1 if radius is None else crops.numel())
    shade_kernel[grid](crops, rows, sums.sum(1), gain, bias, sharp, out, size, 1 / white, channels, step, block)
    if radius is not None:
        grid = views, triton.cdiv(size, BLUR_TILE[0]) * triton.cdiv(size * channels, BLUR_TILE[1])
        across = torch.empty_like(sharp)
        blur_kernel[grid](sharp, rows, gain, bias, across, size, radius, channels, False, *BLUR_TILE)
        blur_kernel[grid](across, rows, gain, bias, out, size, radius, channels, True, *BLUR_TILE)
    return out
