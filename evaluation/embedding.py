"""The features of a data set of any kind, with their names."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..common.errors import UserError
from ..models.encoders.base import Encoder, TableEncoder
from ..models.encoders.images import ImageEncoder
from .features import feature_function, map_all, open_images


def embed_data(
    encoder: Encoder, data: Path | Sequence[Path], device: torch.device, block: int | None = None
) -> tuple[Tensor, list[str]]:
    paths = [data] if isinstance(data, Path) else list(data)
    features, names = _embed(encoder, paths, device, block)
    if not features.isfinite().all():
        raise UserError("The encoder gives non-finite features. Its run diverged, or its weights are damaged.")
    return features, names


def _embed(encoder: Encoder, paths: list[Path], device: torch.device, block: int | None) -> tuple[Tensor, list[str]]:
    if isinstance(encoder, TableEncoder):
        if block is not None:
            raise UserError("--block is for images.")
        if len(paths) != 1:
            raise UserError("Only images can be read from several paths. Give one file.")
        return encoder.embed(paths[0], device)
    assert isinstance(encoder, ImageEncoder)
    source = open_images(paths)
    ids, features = map_all(encoder, source, device, feature_function(encoder, block))
    return features, [source.name(image) for image in ids.tolist()]
