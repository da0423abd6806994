"""Whole pictures, for the protocols that predict masks and boxes."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import UserError
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.decode import open_picture
from ..pipelines.images.pixels import BadImage
from ..pipelines.images.sources.folder import Files
from .features import fit_statistics

STATISTICS_PICTURES, STATISTICS_SIDE, STATISTICS_BATCH = 64, 256, 8


def fit_value_range(encoder: ImageEncoder, paths: Sequence[Path]) -> None:
    """Settle one scale for these training pictures and for those that are scored after them."""
    pictures = Files(paths[0].parent, Path(), [str(path) for path in paths], [None] * len(paths))
    encoder.preprocessing = encoder.preprocessing.for_data(pictures)


def read_picture(path: Path, encoder: ImageEncoder, device: torch.device) -> Tensor:
    """(channels, height, width) in [0, 1]. A score is meaningless without every picture, so a bad one is an error."""
    wanted = encoder.preprocessing.format
    try:
        pixels, _ = open_picture(path.read_bytes()).decode(wanted)
    except (BadImage, OSError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    return torch.from_numpy(pixels.astype(np.float32) / wanted.white).to(device).permute(2, 0, 1)


def normalised(picture: Tensor, encoder: ImageEncoder, size: Iterable[int]) -> Tensor:
    """(1, channels, *size)."""
    statistics = encoder.preprocessing.statistics
    mean = picture.new_tensor(statistics.mean)[:, None, None]
    std = picture.new_tensor(statistics.std)[:, None, None]
    return (F.interpolate(picture[None], tuple(size), mode="bilinear", antialias=True) - mean) / std


def untrained_for(encoder: ImageEncoder, paths: list[Path], device: torch.device) -> ImageEncoder:
    """The baseline, with its batch-norm statistics fitted to these pictures."""
    twin = encoder.untrained_twin()
    twin.backbone.to(device)
    views = [
        normalised(read_picture(path, twin, device), twin, [STATISTICS_SIDE] * 2)
        for path in paths[:STATISTICS_PICTURES]
    ]
    fit_statistics(twin, torch.cat(views).split(STATISTICS_BATCH))
    return twin
