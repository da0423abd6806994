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
BRIGHTNESS = tl.constexpr(colours.BRIGHTNESS)
CONTRAST = tl.constexpr(colours.CONTRAST)
SATURATION = tl.constexpr(colours.SATURATION)
HUE = tl.constexpr(colours.HUE)
FLIP = tl.constexpr(colours.FLIP)
VERTICAL_FLIP = tl.constexpr(colours.VERTICAL_FLIP)
TURNS = tl.constexpr(colours.TURNS)
SIGMA = tl.constexpr(colours.SIGMA)
SOLARISE = tl.constexpr(colours.SOLARISE)
OPERATIONS = tl.constexpr(colours.OPERATIONS)
AMOUNTS = tl.constexpr(colours.AMOUNTS)
SLOTS = tl.constexpr(colours.SLOTS)
COLUMNS = tl.constexpr(colours.COLUMNS)
RED, GREEN, BLUE = (tl.constexpr(weight) for weight in colours.LUMA)
NEGLIGIBLE_SIGMAS = tl.constexpr(colours.NEGLIGIBLE_SIGMAS)


@triton.jit
def _clamp(value):
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def _apply_slots(r, g, b, row, slots, mean):
    for slot in range(slots):
        operation = tl.load(row + OPERATIONS + slot)
        amount = tl.load(row + AMOUNTS + slot)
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
            r = _clamp(amount * r + lift)
            g = _clamp(amount * g + lift)
            b = _clamp(amount * b + lift)
    return r, g, b


@triton.jit
def _contrast_slot(row):
    found = tl.full((), SLOTS, tl.int32)
    for slot in tl.static_range(SLOTS):
        found = tl.where(tl.load(row + OPERATIONS + slot) == CONTRAST, slot, found)
    return found


@triton.jit
def _load_pixels(crops, at, wanted, level_size, CHANNELS: tl.constexpr):
    r = tl.load(crops + at, wanted, other=0).to(tl.float32) * level_size
    g = r
    b = r
    if CHANNELS == 3:
        g = tl.load(crops + at + 1, wanted, other=0).to(tl.float32) * level_size
        b = tl.load(crops + at + 2, wanted, other=0).to(tl.float32) * level_size
    return r, g, b


@triton.jit
def _source_pixel(pixel, row, height, width):
    """Which pixel of the crop lands here, once it is flipped and turned. Only a square is turned."""
    turns = tl.load(row + TURNS)
    y = pixel // width
    x = pixel % width
    y = tl.where((turns == 1) | (turns == 2), height - 1 - y, y)
    x = tl.where(turns >= 2, width - 1 - x, x)
    is_transposed = (turns == 1) | (turns == 3)
    line = tl.where(is_transposed, x, y)
    column = tl.where(is_transposed, y, x)
    line = tl.where(tl.load(row + VERTICAL_FLIP) > 0, height - 1 - line, line)
    column = tl.where(tl.load(row + FLIP) > 0, width - 1 - column, column)
    return line * width + column


@triton.jit
def _finish(value, at, band, wanted, row, gain, bias, out):
    value = tl.where(tl.load(row + SOLARISE) > 0, tl.minimum(value, 1 - value), value)
    value = value * tl.load(gain + band) + tl.load(bias + band)
    tl.store(out + at, value.to(out.dtype.element_ty), wanted)


@triton.jit
def luma_kernel(crops, rows, sums, length, level_size, CHANNELS: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr):
    """Each block's share of the mean that contrast blends towards."""
    view = tl.program_id(0).to(tl.int64)
    row = rows + view * COLUMNS
    slots = _contrast_slot(row)
    if slots < SLOTS:
        at = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)) * STEP
        r, g, b = _load_pixels(crops + view * length, at, at < length, level_size, CHANNELS)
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
    height,
    width,
    level_size,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Flip, turn and colour. A view that is to be blurred goes to `sharp`; any other is finished here."""
    view = tl.program_id(0).to(tl.int64)
    row = rows + view * COLUMNS
    length = height * width * CHANNELS
    at = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)) * STEP
    wanted = at < length
    source = _source_pixel(at // CHANNELS, row, height, width) * CHANNELS + at % CHANNELS
    r, g, b = _load_pixels(crops + view * length, source, wanted, level_size, CHANNELS)
    r, g, b = _apply_slots(r, g, b, row, SLOTS, tl.load(means + view))
    for channel in tl.static_range(STEP):
        unless_red = g if channel == 1 else b
        value = r if channel == 0 else unless_red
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
    height,
    width,
    radius,
    CHANNELS: tl.constexpr,
    DOWN: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One direction of the blur, with reflected borders. The pass down also finishes the view."""
    view = tl.program_id(0).to(tl.int64)
    blocks = tl.cdiv(width * CHANNELS, BLOCK)
    row = rows + view * COLUMNS
    pitch = width * CHANNELS
    sigma = tl.load(row + SIGMA)
    if sigma > 0:
        line = (tl.program_id(1) // blocks * LINES + tl.arange(0, LINES))[:, None]
        along = (tl.program_id(1) % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
        at = line * pitch + along
        wanted = (line < height) & (along < pitch)
        position = line if DOWN else along // CHANNELS
        last = (height if DOWN else width) - 1
        reach = tl.minimum((sigma * NEGLIGIBLE_SIGMAS + 0.5).to(tl.int32), radius)
        total = tl.zeros((LINES, BLOCK), tl.float32)
        weights = tl.zeros((), tl.float32)
        source += view * height * pitch
        for shift in range(-reach, reach + 1):
            weight = tl.exp(-0.5 / (sigma * sigma) * shift * shift)
            moved = last - tl.abs(last - tl.abs(position + shift)) - position
            total += weight * tl.load(source + (at + moved * (pitch if DOWN else CHANNELS)), wanted, other=0)
            weights += weight
        out += view * height * pitch
        if DOWN:
            _finish(total * (1 / weights), at, along % CHANNELS, wanted, row, gain, bias, out)
        else:
            tl.store(out + at, total * (1 / weights), wanted)


def colour_views(
    crops: Tensor, rows: Tensor, white: int, radius: int | None, gain: Tensor, bias: Tensor, dtype: torch.dtype
) -> Tensor:
    """Colour `crops` (views, height, width, channels). `radius` is None where the recipe never blurs."""
    views, height, width, channels = crops.shape
    length = height * width * channels
    step = 3 if channels == 3 else 1
    block = PIXELS_PER_PROGRAM
    grid = views, triton.cdiv(length, step * block)
    sums = rows.new_zeros(grid)
    luma_kernel[grid](crops, rows, sums, length, 1 / white, channels, step, block)

    out = torch.empty_like(crops, dtype=dtype)
    sharp = rows.new_empty(1 if radius is None else crops.numel())
    shade_kernel[grid](
        crops, rows, sums.sum(1), gain, bias, sharp, out, height, width, 1 / white, channels, step, block
    )
    if radius is not None:
        grid = views, triton.cdiv(height, BLUR_TILE[0]) * triton.cdiv(width * channels, BLUR_TILE[1])
        across = torch.empty_like(sharp)
        blur_kernel[grid](sharp, rows, gain, bias, across, height, width, radius, channels, False, *BLUR_TILE)
        blur_kernel[grid](across, rows, gain, bias, out, height, width, radius, channels, True, *BLUR_TILE)
    return out
