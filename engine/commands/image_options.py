"""Arguments that the commands which use an image encoder share."""

import argparse
import math
from typing import TYPE_CHECKING

from ...common.urls import as_path
from .options import open_encoder

if TYPE_CHECKING:  # torch is imported only once a command runs
    from ...models.encoders.images import ImageEncoder


def above_zero(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def add_paths(parser: argparse.ArgumentParser, flag: str, meaning: str, required: bool = True) -> None:
    parser.add_argument(
        flag, type=as_path, required=required, action="append", metavar="PATH", help=f"{meaning}; may be repeated"
    )


def open_image_encoder(options: argparse.Namespace) -> "ImageEncoder":
    from ..inference import require_images

    return require_images(open_encoder(options), options.encoder)
