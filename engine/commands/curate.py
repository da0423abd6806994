"""Drop the copies in a set of images, thin out its common kinds to --keep, and write a list that --data takes."""

import argparse
from pathlib import Path

from .image_options import above_zero, add_paths
from .options import add_encoder, add_json, show


def arguments(parser: argparse.ArgumentParser) -> None:
    add_encoder(parser, default="a public ConvNeXt")
    add_paths(parser, "--data", "the images to choose from")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a list, such as kept.csv, or a .pack")
    parser.add_argument(
        "--keep",
        type=above_zero,
        metavar="SHARE|N",
        help="thin out common kinds, down to this share or number of the distinct images (default: keep all)",
    )
    parser.add_argument("--dropped", type=Path, metavar="FILE", help="also list the other images, with the reasons")
    parser.add_argument("--seed", type=int, help="of the draw (0)")
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ..curating import Curating, curate_data
    from ..explain import validated

    given = {
        name: value for name, value in vars(options).items() if name in Curating.model_fields and value is not None
    }
    result = curate_data(validated(Curating, given))
    show(result._asdict(), options.json)
