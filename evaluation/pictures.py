"""Views as pictures that a person can look at."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ..pipelines.images.preprocessing import Preprocessing

GAP = 4
SMALLEST_CELL = 96
SHOWN_DEVIATIONS = 2.5


def displayable(views: Tensor, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Normalised (views, channels, h, w) as RGB. Deep data is stretched, and only three bands are shown."""
    views = views.detach().float().cpu().movedim(1, -1)
    if preprocessing.format.bits == 8:
        views = views * torch.tensor(preprocessing.statistics.std) + torch.tensor(preprocessing.statistics.mean)
    else:
        views = 0.5 + views / (2 * SHOWN_DEVIATIONS)
    bands = [min(band, views.shape[-1] - 1) for band in range(3)]
    return (255 * views[..., bands].clamp(0, 1)).round().byte().numpy()


def zoom_for(columns: Sequence[NDArray[np.uint8]]) -> int:
    """The whole factor by which small pictures are enlarged. Each column is (rows, height, width, 3)."""
    return math.ceil(SMALLEST_CELL / max(column.shape[1] for column in columns))


def enlarged(pixels: NDArray[np.uint8], zoom: int) -> Image.Image:
    """Without smoothing, so that it shows what the network gets."""
    return Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))


def contact_sheet(columns: Sequence[NDArray[np.uint8]]) -> Image.Image:
    """The columns side by side, without captions."""
    zoom = zoom_for(columns)
    row_height = max(column.shape[1] for column in columns) * zoom + GAP
    lefts = np.cumsum([GAP, *(column.shape[2] * zoom + GAP for column in columns)]).tolist()
    sheet = Image.new("RGB", (lefts[-1], GAP + len(columns[0]) * row_height), "white")
    for left, column in zip(lefts, columns, strict=False):
        for row, pixels in enumerate(column):
            sheet.paste(enlarged(pixels, zoom), (left, GAP + row * row_height))
    return sheet
