"""Write a backbone for another library, with its preprocessing."""

import argparse
from pathlib import Path

from .options import add_encoder, open_encoder


def arguments(parser: argparse.ArgumentParser) -> None:
    add_encoder(parser)
    parser.add_argument(
        "--to",
        required=True,
        choices=("torchvision", "timm", "onnx", "detectron2", "transformers", "sentence-transformers"),
    )
    parser.add_argument("--out", type=Path, required=True, metavar="PATH", help="a folder, or the weights file")


def run(options: argparse.Namespace) -> None:
    from ...evaluation.export import export

    print(*export(open_encoder(options), options.to, options.out), sep="\n")
