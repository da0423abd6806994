"""Draw a recipe's views: a row for each image, with captions that say what was done to each view."""

import argparse
from pathlib import Path

from ...common.errors import UserError
from .image_options import add_paths
from .options import add_recipe, parse_settings, positive


def arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser, default="auto")
    add_paths(parser, "--data", "the images")
    parser.add_argument("--out", type=Path, default=Path("views.png"), metavar="FILE.png", help="(views.png)")
    parser.add_argument("--images", type=positive, default=8, metavar="N", help="how many to draw (8)")


def run(options: argparse.Namespace) -> None:
    import tempfile

    import torch

    from ...common.devices import default_device
    from ...common.files import refuse_existing
    from ...common.ownership import is_own_picture, save_picture
    from ...evaluation.view_sheet import view_sheet
    from ...pipelines.images.sources import open_dataset
    from ...pipelines.order import Order
    from ..configure import load_config
    from ..tasks.image_settings import for_images, open_feed, preprocessing_for

    if options.out.suffix.lower() != ".png":
        raise UserError(f"The picture is a PNG, so --out must end in .png: {options.out}")
    out = options.out.expanduser()
    refuse_existing(out, unless=is_own_picture)
    settings = {"data": options.data, "loading.resident": False} | parse_settings(options.settings)
    config, _ = load_config(options.recipe, settings)
    config = for_images(config, options.recipe)
    source = open_dataset(options.data).train
    with tempfile.TemporaryDirectory() as scratch:
        preprocessing = preprocessing_for(config, source)
        feed = open_feed(config, source, preprocessing, default_device(), torch.float32, Path(scratch))
        order = Order(len(source), min(options.images, len(source)), config.seed)
        save_picture(view_sheet(feed, order, list(config.views)), out)
    print(out)
