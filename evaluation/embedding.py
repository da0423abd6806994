"""The features of a data set of any kind, with their names."""

from pathlib import Path

import torch
from torch import Tensor

from ..common.errors import UserError
from ..models.encoders.base import Encoder, TableEncoder
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources import open_source
from .features import embed


def embed_data(
    encoder: Encoder, data: Path, device: torch.device, block: int | None = None
) -> tuple[Tensor, list[str]]:
    if isinstance(encoder, TableEncoder):
        if block is not None:
            raise UserError("--block is for images.")
        return encoder.embed(data, device)
    assert isinstance(encoder, ImageEncoder)
    source = open_source(data)
    ids, features = embed(encoder, source, device, block=block)
    return features, [source.name(image) for image in ids.tolist()]
