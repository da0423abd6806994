"""Draw a recipe's views: a row for each image, with the plain image first."""

import argparse
from pathlib import Path

from ...common.errors import UserError
from .options import add_recipe, parse_settings, positive


def arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--data", required=True, metavar="PATH")
    parser.add_argument("--out", type=Path, default=Path("views.png"), metavar="FILE.png")
    parser.add_argument("--images", type=positive, default=8, metavar="N")


def run(options: argparse.Namespace) -> None:
    import tempfile

    import torch

    from ...common.devices import default_device
    from ...common.files import replacing
    from ...evaluation.pictures import view_sheet
    from ...pipelines.images.sources import open_source
    from ...pipelines.order import Order
    from ..config import load_config
    from ..tasks.image_settings import ImageConfig, open_feed, preprocessing_for

    if options.out.suffix.lower() != ".png":
        raise UserError(f"The picture is a PNG, so --out must end in .png: {options.out}")
    config, _ = load_config(options.recipe, {"loading.resident": False} | parse_settings(options.settings))
    if not isinstance(config, ImageConfig):
        raise UserError(f"{options.recipe} is not a recipe for images.")
    source = open_source(options.data)
    with tempfile.TemporaryDirectory() as scratch, replacing(options.out) as partial:
        feed = open_feed(
            config, source, preprocessing_for(config, source), default_device(), torch.float32, Path(scratch)
        )
        view_sheet(feed, Order(len(source), min(options.images, len(source)), config.seed)).save(partial, "PNG")
    print(options.out)
