"""Opening an encoder to embed or score data with."""

from pathlib import Path

from torch import nn

from ..common.errors import UserError
from ..models.encoders.base import Encoder
from ..models.encoders.images import ImageEncoder
from ..models.encoders.loading import load_encoder
from ..pipelines.images.value_range import GivenRange
from .explain import validated


def open_for_inference(
    where: str | Path,
    backbone: str = "",
    size: int | None = None,
    network: nn.Module | None = None,
    value_range: str | tuple[float, float] | None = None,
    no_data: float | None = None,
) -> Encoder:
    given = validated(GivenRange, {"value_range": value_range, "no_data": no_data})
    encoder = load_encoder(where, backbone=backbone, size=size, network=network)
    if isinstance(encoder, ImageEncoder):
        encoder.preprocessing = encoder.preprocessing.with_given(given)
    elif given != GivenRange():
        raise UserError(f"--value-range and --no-data are for images, and {where} is an encoder of other data.")
    return encoder


def require_images(encoder: Encoder, where: str | Path) -> ImageEncoder:
    if not isinstance(encoder, ImageEncoder):
        raise UserError(f"This command is for images, and {where} is an encoder of other data.")
    return encoder
