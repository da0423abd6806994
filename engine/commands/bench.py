"""Time each stage and each loader on your own images, beside torchvision, and show what packing would gain."""

import argparse

from ...common.errors import UserError
from .image_options import add_paths
from .options import add_json, add_recipe, parse_settings, show


def arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser, "--data", "the images")
    add_recipe(parser, default="simclr-imagenet")
    parser.add_argument("--seconds", type=float, default=2.0, help="for which each is timed (2)")
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ...common.devices import allow_triton, default_device
    from ...pipelines.images.sources import open_dataset
    from ..configure import load_config
    from ..loading_speed import LoadingSpeed
    from ..tasks.image_settings import for_images

    if not 0 < options.seconds <= 3600:
        raise UserError("--seconds must be above 0, and at most 3600.")
    config, _ = load_config(options.recipe, {"data": options.data} | parse_settings(options.settings))
    config = for_images(config, options.recipe)
    allow_triton(config.triton)
    source = open_dataset(options.data).train
    source.require_random_access()
    show(LoadingSpeed(config, source, default_device(), options.seconds).report(), options.json)
