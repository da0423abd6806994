"""Label images with a classifier from `finetune`, and write each one's name, label and confidence."""

import argparse
from collections import Counter
from pathlib import Path

from .image_options import add_paths
from .options import add_json, show


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file that `finetune` wrote")
    add_paths(parser, "--data", "the images to label")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=".csv, .tsv or .jsonl")
    add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ...common.devices import default_device
    from ...common.files import refuse_existing
    from ...evaluation.classifying import Prediction, predict
    from ...evaluation.features import open_images
    from ...models.encoders.classifier import load_classifier
    from ...pipelines.tables import write_table

    refuse_existing(options.out)
    classifier = load_classifier(options.model.expanduser())
    source = open_images(options.data)
    predictions = predict(classifier, source, default_device())
    write_table(options.out, Prediction._fields, predictions)
    counts = Counter(prediction.label for prediction in predictions)
    result = {"out": str(options.out), "images": len(predictions), "bad_files": len(source) - len(predictions)}
    show({**result, "labels": dict(counts.most_common())}, options.json)
