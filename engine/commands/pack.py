"""Convert a data set into one file that is quick to read. Repeat the command to continue."""

import argparse
from pathlib import Path
from typing import Literal

from .options import positive
from .reading import add_reading, open_sources


def arguments(parser: argparse.ArgumentParser) -> None:
    add_reading(parser)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument(
        "--short-side", type=positive, metavar="N", help="shrink larger pictures to this, and store those as JPEGs"
    )
    parser.add_argument(
        "--quality", type=int, choices=range(1, 101), default=90, metavar="1-100", help="of those JPEGs (90)"
    )
    storage = parser.add_mutually_exclusive_group()
    storage.add_argument("--raw", action="store_true", help="store uncompressed pixels")
    storage.add_argument("--jpeg", action="store_true", help="store 8-bit pictures, frames and tiles as JPEGs")
    parser.add_argument("--format", choices=("viewmill", "beton"), help="default: beton if OUT ends in .beton")
    parser.add_argument("--threads", type=positive, metavar="N")


def run(options: argparse.Namespace) -> None:
    from ...common.files import refuse_existing
    from ...common.progress import say
    from ...pipelines.images.packing import Conversion, pack

    out = options.out.expanduser()
    refuse_existing(out)
    by_name: Literal["viewmill", "beton"] = "beton" if out.suffix.lower() == ".beton" else "viewmill"
    conversion = Conversion(options.short_side, options.raw, options.quality, options.format or by_name, options.jpeg)
    source, dataset = open_sources(options)
    say(dataset.account())
    count = pack(source, out, conversion, options.threads)
    bad = f" {len(source) - count:,} bad file(s) were left out." if count < len(source) else ""
    print(f"{out}: {count:,} images, {out.stat().st_size / 1e6:,.1f} MB.{bad}")
