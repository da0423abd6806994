"""The resize in Triton: one launch cuts every view of a resolution from a flat store of pictures."""

import triton
import triton.language as tl
from torch import Tensor

PIXELS_PER_PROGRAM = 256


@triton.jit
def _filter_window(start, length, limit, position, size):
    """The centre, half-width and first tap of the filter at each output position, and a bound on its taps."""
    scale = length / size
    reach = tl.maximum(scale, 1.0)
    centre = start + (position.to(tl.float32) + 0.5) * scale
    first = tl.minimum(tl.maximum((centre - reach + 0.5).to(tl.int32), 0), limit - 1)
    return centre, reach, first, (2 * reach).to(tl.int32) + 1


@triton.jit
def _tap_weight(position, centre, reach, limit):
    return tl.where(position < limit, tl.maximum(reach - tl.abs(position + 0.5 - centre), 0.0), 0.0)


@triton.jit
def resize_kernel(
    store,
    layout,
    boxes,
    out,
    images,
    views,
    out_height,
    out_width,
    CHANNELS: tl.constexpr,
    BANDS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    crop = tl.program_id(0)
    image = crop % images
    view = crop // images
    picture = store + tl.load(layout + 3 * image)
    height = tl.load(layout + 3 * image + 1).to(tl.int32)
    width = tl.load(layout + 3 * image + 2).to(tl.int32)
    box = boxes + 4 * (image * views + view)

    pixel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    band = tl.arange(0, BANDS)[None, :]
    area = out_height * out_width
    y = pixel // out_width
    x = pixel % out_width
    wanted = (pixel < area)[:, None] & (band < CHANNELS)
    across, reach_x, left, columns = _filter_window(tl.load(box), tl.load(box + 2), width, x, out_width)
    down, reach_y, top, rows = _filter_window(tl.load(box + 1), tl.load(box + 3), height, y, out_height)

    total = tl.zeros((BLOCK, BANDS), tl.float32)
    weights = tl.zeros((BLOCK,), tl.float32)
    for row in range(rows):
        row_weight = _tap_weight(top + row, down, reach_y, height)
        for column in range(columns):
            weight = row_weight * _tap_weight(left + column, across, reach_x, width)
            at = ((top + row) * width + left + column) * CHANNELS
            values = tl.load(picture + at[:, None] + band, wanted & (weight > 0)[:, None], other=0)
            total += weight[:, None] * values.to(tl.float32)
            weights += weight
    rounded = (total / tl.maximum(weights, 1e-9)[:, None] + 0.5).to(tl.int32)
    target = out + (crop.to(tl.int64) * area + pixel[:, None]) * CHANNELS + band
    tl.store(target, rounded.to(out.dtype.element_ty), wanted)


def resize_stored(store: Tensor, layout: Tensor, boxes: Tensor, out: Tensor) -> None:
    """Fill `out` (views, images, height, width, channels) from `boxes` (images, views, 4)."""
    views, images, height, width, channels = out.shape
    grid = views * images, triton.cdiv(height * width, PIXELS_PER_PROGRAM)
    bands = triton.next_power_of_2(channels)
    resize_kernel[grid](store, layout, boxes, out, images, views, height, width, channels, bands, PIXELS_PER_PROGRAM)
