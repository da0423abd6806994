"""Write the features of every image, sentence, graph, node, user or item to an .npz file, with their names."""

import argparse
from pathlib import Path

from .options import add_encoder, open_encoder


def arguments(parser: argparse.ArgumentParser) -> None:
    add_encoder(parser)
    parser.add_argument("--data", type=Path, required=True, metavar="PATH")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    parser.add_argument("--block", type=int, help="pool this block, counted from 1, instead of the output")


def run(options: argparse.Namespace) -> None:
    import numpy as np

    from ...errors import UserError
    from ...evaluation.encoder import default_device
    from ...files import refuse_existing, replacing

    refuse_existing(options.out)
    encoder, block = open_encoder(options), {} if options.block is None else {"block": options.block}
    if block and encoder.description()["domain"] != "images":
        raise UserError("--block is for images.")
    with replacing(options.out) as partial, partial.open("wb") as file:
        embeddings, names = encoder.embed(options.data, default_device(), **block)
        np.savez(file, embeddings=embeddings.cpu().numpy(), names=np.array(names))
    print(f"{options.out}: {len(names):,} × {embeddings.shape[1]}")
