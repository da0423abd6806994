"""Write the features of every image, sentence, graph, node, user or item to an .npz file, with their names."""

import argparse
from pathlib import Path

from .image_options import add_paths
from .options import add_encoder, open_encoder


def arguments(parser: argparse.ArgumentParser) -> None:
    add_encoder(parser)
    add_paths(parser, "--data", "what to embed")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    parser.add_argument("--block", type=int, help="pool this block, counted from 1, instead of the output")


def run(options: argparse.Namespace) -> None:
    import numpy as np

    from ...common.devices import default_device
    from ...common.files import refuse_existing, replacing
    from ...evaluation.embedding import embed_data

    refuse_existing(options.out)
    encoder = open_encoder(options)
    embeddings, names = embed_data(encoder, options.data, default_device(), options.block)
    with replacing(options.out) as partial, partial.open("wb") as file:
        np.savez(file, embeddings=embeddings.cpu().numpy(), names=np.array(names))
    print(f"{options.out}: {len(names):,} × {embeddings.shape[1]}")
