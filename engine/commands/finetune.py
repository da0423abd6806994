"""Train a classifier on labelled images, score it on held-out ones, and keep it for `predict`."""

import argparse
from pathlib import Path

from ...common.errors import UserError
from .image_options import above_zero, add_paths, open_image_encoder
from .options import add_encoder, add_json, positive, show


def arguments(parser: argparse.ArgumentParser) -> None:
    add_encoder(parser)
    add_paths(parser, "--data", "labelled images")
    add_paths(parser, "--val", "to score on (default: the data's val or test split, or a fifth of it)", required=False)
    parser.add_argument("--out", type=Path, required=True, metavar="MODEL", help="the file to write")
    parser.add_argument("--epochs", type=positive, default=10, help="of fine-tuning (10)")
    parser.add_argument("--lr", type=above_zero, help="the backbone's (0.0005 with batch norm, otherwise 0.00002)")
    parser.add_argument("--frozen", action="store_true", help="train the linear head alone, which is much quicker")
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ...common.devices import default_device
    from ...common.files import refuse_existing
    from ...common.progress import say
    from ...evaluation.classifying import train_classifier
    from ...models.encoders.base import TORCH_SUFFIXES
    from ...pipelines.images.sources import open_dataset

    refuse_existing(options.out)
    if options.out.suffix.lower() in TORCH_SUFFIXES:
        raise UserError(f"The model is a safetensors file. Name it {options.out.with_suffix('.safetensors')}.")
    encoder = open_image_encoder(options)
    dataset = open_dataset(options.data, options.val)
    say(dataset.account())
    epochs = 0 if options.frozen else options.epochs
    classifier, result = train_classifier(encoder, dataset, default_device(), epochs, options.lr)
    classifier.save(options.out, result)
    show({"model": str(options.out), **result}, options.json)
