"""The arguments with which `scan` and `pack` open their data."""

import argparse
import math
from typing import TYPE_CHECKING

from .options import add_sources, positive

if TYPE_CHECKING:  # NumPy and the rest are imported only once a command runs
    from ...pipelines.images.sources import Dataset, Source


def _rate(text: str) -> float:
    if not 1e-6 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def add_reading(parser: argparse.ArgumentParser) -> None:
    add_sources(parser)
    parser.add_argument("--fps", type=_rate, metavar="RATE", help="frames to take from each second of video (1)")
    parser.add_argument("--tile", type=positive, metavar="N", help="cut each image into squares (512 if it is huge)")
    parser.add_argument("--keep-blank", action="store_true", help="keep the tiles that show nothing")


def open_sources(options: argparse.Namespace) -> tuple["Source", "Dataset"]:
    from ...pipelines.images.sources import Reading, open_whole

    return open_whole(options.sources, Reading(options.label_column, options.fps, options.tile, options.keep_blank))
