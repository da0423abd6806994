"""Whole pictures, for the protocols that predict masks and boxes."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import cannot_read
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.decode import open_picture
from ..pipelines.images.pixels import BadImage


def read_picture(path: Path, encoder: ImageEncoder, device: torch.device) -> Tensor:
    """(channels, height, width) in [0, 1]. A score is meaningless without every picture, so a bad one is an error."""
    wanted = encoder.preprocessing.format
    try:
        pixels, _ = open_picture(path.read_bytes()).decode(wanted)
    except (BadImage, OSError) as error:
        raise cannot_read(path, error) from error
    return torch.from_numpy(pixels.astype(np.float32) / wanted.white).to(device).permute(2, 0, 1)


def normalised(picture: Tensor, encoder: ImageEncoder, size: Iterable[int]) -> Tensor:
    """(1, channels, *size)."""
    statistics = encoder.preprocessing.statistics
    mean = picture.new_tensor(statistics.mean)[:, None, None]
    std = picture.new_tensor(statistics.std)[:, None, None]
    return (F.interpolate(picture[None], tuple(size), mode="bilinear", antialias=True) - mean) / std
