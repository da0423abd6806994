"""Shrinking a picture for a pack, in its own type and with its gaps kept as gaps."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .picture import Picture
from .resize.cpu import resize_box
from .stored import Stored, Values


def shrunk(picture: Picture, height: int, width: int) -> Stored:
    """The picture's own values at this size, which may be its full size."""
    reduction = min(picture.height / height, picture.width / width)
    stored, factor = picture.stored(reduction=reduction)
    if (height, width) == (picture.height, picture.width):
        return stored
    if stored.is_deep or stored.alpha:
        return replace(stored, values=_shrink_measurements(stored, height, width))
    values = np.empty((height, width, picture.channels), np.uint8)
    whole = np.array([0, 0, picture.width / factor, picture.height / factor], np.float32)
    resize_box(np.ascontiguousarray(stored.values), whole, values)
    return replace(stored, values=values)


def _shrink_measurements(stored: Stored, height: int, width: int) -> Values:
    """Missing and clear values are left out of each average. Where the nearest value is missing, it is kept."""
    missing = stored.missing()
    weights = (~missing).astype(np.float32)
    if stored.alpha and not stored.sample().alpha_is_measurement():
        missing[..., -1] = False
        weights[..., -1] = 1
        weights[..., :-1] *= stored.opacity() > 0

    rows = (np.arange(height) + 0.5) * missing.shape[0] / height
    columns = (np.arange(width) + 0.5) * missing.shape[1] / width
    nearest = np.ix_(rows.astype(int), columns.astype(int))
    small = stored.values[nearest]
    for band in range(small.shape[2]):
        values = np.where(missing[..., band], 0, stored.values[..., band]).astype(np.float32)
        total = _resize_plane(values * weights[..., band], height, width)
        weight = _resize_plane(weights[..., band], height, width)
        has_data = ~missing[..., band][nearest] & (weight > 0)
        average = total[has_data] / weight[has_data]
        small[..., band][has_data] = average if small.dtype.kind == "f" else average.round()
    return small


def _resize_plane(plane: NDArray[np.float32], height: int, width: int) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))
