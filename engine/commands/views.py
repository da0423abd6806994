"""Draw a recipe's views: a row for each image, with the plain image first."""

import argparse
from pathlib import Path

from ...common.errors import UserError
from .options import add_recipe, parse_settings, positive


def arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--data", required=True, action="append", metavar="PATH", help="may be given several times")
    parser.add_argument("--out", type=Path, default=Path("views.png"), metavar="FILE.png")
    parser.add_argument("--images", type=positive, default=8, metavar="N")


def run(options: argparse.Namespace) -> None:
    import tempfile

    import torch

    from ...common.devices import default_device
    from ...common.files import refuse_existing
    from ...common.ownership import is_own_picture, save_picture
    from ...evaluation.pictures import view_sheet
    from ...pipelines.images.sources import open_dataset
    from ...pipelines.order import Order
    from ..configure import load_config
    from ..tasks.image_settings import ImageConfig, open_feed, preprocessing_for

    if options.out.suffix.lower() != ".png":
        raise UserError(f"The picture is a PNG, so --out must end in .png: {options.out}")
    out = options.out.expanduser()
    refuse_existing(out, unless=is_own_picture)
    config, _ = load_config(options.recipe, {"loading.resident": False} | parse_settings(options.settings))
    if not isinstance(config, ImageConfig):
        raise UserError(f"{options.recipe} is not a recipe for images.")
    source = open_dataset(options.data).train
    with tempfile.TemporaryDirectory() as scratch:
        preprocessing = preprocessing_for(config, source)
        feed = open_feed(config, source, preprocessing, default_device(), torch.float32, Path(scratch))
        order = Order(len(source), min(options.images, len(source)), config.seed)
        save_picture(view_sheet(feed, order), out)
    print(out)
