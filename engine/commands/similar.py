"""List the images of a set that are most like a given one."""

import argparse
import json
from pathlib import Path

from ...common.errors import UserError
from ...common.urls import as_path
from .image_options import add_paths, open_image_encoder
from .options import add_encoder, add_json, positive


def arguments(parser: argparse.ArgumentParser) -> None:
    add_encoder(parser)
    add_paths(parser, "--data", "the images to search")
    parser.add_argument("--to", type=as_path, required=True, metavar="IMAGE", help="an image's file")
    parser.add_argument("--k", type=positive, default=10, help="how many to list (10)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write them to a .csv, .tsv or .jsonl")
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ...common.devices import default_device
    from ...common.files import refuse_existing
    from ...evaluation.features import open_images
    from ...evaluation.search import Match, most_similar
    from ...pipelines.tables import write_table

    if options.out:
        refuse_existing(options.out)
    query = open_images(options.to)
    if len(query) != 1:
        raise UserError(f"--to takes one image, and {options.to} holds {len(query):,}.")
    matches = most_similar(open_image_encoder(options), open_images(options.data), query, options.k, default_device())
    if options.out:
        write_table(options.out, Match._fields, matches)
    if options.json:
        print(json.dumps({"to": str(options.to), "similar": [match._asdict() for match in matches]}))
        return
    for name, similarity in matches:
        print(f"{similarity:.4f}  {name if name.isprintable() else repr(name)}")
