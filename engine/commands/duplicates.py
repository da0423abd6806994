"""Find the images of a set that are resized, recompressed or slightly cropped copies of one another."""

import argparse
from pathlib import Path

from .image_options import add_paths, open_image_encoder
from .options import add_encoder, add_json, show


def arguments(parser: argparse.ArgumentParser) -> None:
    add_encoder(parser)
    add_paths(parser, "--data", "the images to search")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="of pairs: .csv, .tsv or .jsonl")
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ...common.devices import default_device
    from ...common.files import refuse_existing
    from ...evaluation.duplicates import Duplicate, find_duplicates
    from ...evaluation.features import open_images
    from ...pipelines.tables import write_table

    refuse_existing(options.out)
    encoder = open_image_encoder(options)
    source = open_images(options.data)
    duplicates, images = find_duplicates(encoder, source, default_device())
    write_table(options.out, Duplicate._fields, duplicates)
    result = {
        "out": str(options.out),
        "images": images,
        "bad_files": len(source) - images,
        "pairs": len(duplicates),
        "groups": len({duplicate.group for duplicate in duplicates}),
    }
    show(result, options.json)
