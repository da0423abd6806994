"""Write the features of every image to an .npz file, under the keys `embeddings` and `names`."""

import argparse
from pathlib import Path

from .options import add_encoder, open_encoder


def arguments(parser: argparse.ArgumentParser) -> None:
    add_encoder(parser)
    parser.add_argument("--data", required=True, metavar="PATH")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    parser.add_argument("--block", type=int, help="pool this block, counted from 1, instead of the output")


def run(options: argparse.Namespace) -> None:
    import numpy as np

    from ...files import refuse_existing, replacing
    from ..interface import embed_with

    refuse_existing(options.out)
    with replacing(options.out) as partial, partial.open("wb") as file:
        embeddings, names = embed_with(open_encoder(options), options.data, options.block)
        np.savez(file, embeddings=embeddings, names=np.array(names))
    print(f"{options.out}: {len(names):,} × {embeddings.shape[1]}")
