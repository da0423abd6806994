"""Score a run or a public model."""

import argparse
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from ...common.urls import as_path
from .image_options import above_zero, open_image_encoder
from .options import add_encoder, add_json, positive, show


def _percentage(text: str) -> float:
    if not 0 < float(text) <= 100:
        raise argparse.ArgumentTypeError("must be above 0, and at most 100")
    return float(text)


OPTIONS: dict[str, dict[str, Any]] = {
    "untrained": {"action": "store_true", "help": "also score the same network with random weights"},
    "block": {"type": int, "help": "probe this block, counted from 1, instead of the output; 0 is the raw pixels"},
    "k": {"type": positive, "help": "neighbours (200, or fewer to suit the labels), or items in a list (20)"},
    "temperature": {"type": above_zero, "help": "of their votes (0.07; 0.1 for views up to 64 px)"},
    "samples": {"type": positive, "help": "images to score (1024, or twice the features' width if that is more)"},
    "epochs": {"type": positive},
    "augmented": {"action": "store_true", "help": "train on fresh crops, as papers do, instead of cached features"},
    "percent": {"type": _percentage, "nargs": "+", "help": "of the labels (1 10)"},
    "lr": {"type": float, "help": "the backbone's (0.0001)"},
    "pooling": {"choices": ("first", "mean"), "help": "of the tokens (default: the encoder's own)"},
    "labels": {"type": Path, "metavar": "FILE", "help": "a table of ids and labels, if the data has none"},
    "seed": {"type": int, "help": "of the folds (0)"},
    "keep_repeats": {"action": "store_true", "help": "score every copy of a repeated graph, as the papers do"},
    "min_rating": {"type": float, "help": "rows rated below it are left out (default: the run's)"},
    "columns": {
        "nargs": "+",
        "metavar": "NAME",
        "help": "by heading or number, as in `train`: 1,2 (default: the run's, or found)",
    },
}
# Protocol → the kind of data, what it is, and its options.
PROTOCOLS = {
    "knn": ("images", "weighted nearest neighbours", "untrained", "block", "k", "temperature"),
    "linear": ("images", "a linear probe, at many rates in one pass", "untrained", "block", "epochs", "augmented"),
    "finetune": ("images", "fine-tuning on a share of the labels", "untrained", "percent", "epochs", "lr"),
    "cluster": ("images", "k-means against the labels: ACC, NMI and ARI", "untrained", "block"),
    "segment": ("images", "a linear probe on pixels: mean IoU", "untrained", "block", "epochs"),
    "detect": ("images", "Faster or Mask R-CNN on VOC or COCO annotations: mAP", "untrained", "epochs", "lr"),
    "label-free": ("images", "RankMe and LiDAR, which need no labels", "untrained", "samples"),
    "sts": ("text", "Spearman's correlation of cosines with scored pairs of sentences", "pooling", "columns"),
    "probe": ("text", "a linear probe on labelled sentences", "pooling", "columns"),
    "folds": (
        "graphs",
        "10-fold accuracy on labelled graphs or nodes, beside the untrained network's and that of degrees alone",
        "labels",
        "seed",
        "keep_repeats",
        "columns",
    ),
    "rank": (
        "interactions",
        "Recall and NDCG of top-k lists, beside those of EASE or item-kNN, and of the most popular items",
        "k",
        "min_rating",
        "columns",
    ),
}
WHOLE_PICTURES = ("segment", "detect")  # for these, --size is the shorter side
NOTHING_TO_FIT = ("label-free", "sts", "folds", "rank")  # these score --val if it is given, and otherwise --data


def arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="PROTOCOL")
    for kind, (domain, meaning, *names) in PROTOCOLS.items():
        protocol = kinds.add_parser(kind, help=f"{domain}: {meaning}", description=meaning)
        add_encoder(protocol, images=domain == "images")
        paths: dict[str, Any] = {"type": as_path, "action": "append", "default": [], "metavar": "PATH"}
        if kind in NOTHING_TO_FIT:
            protocol.add_argument("--data", help="what to score; may be repeated", **paths)
            protocol.add_argument("--val", help="scored in place of --data", **paths)
        else:
            protocol.add_argument("--data", required=True, help="what to learn from; may be repeated", **paths)
            protocol.add_argument("--val", help="default: the val or test split of --data, or a part of it", **paths)
        for name in names:
            protocol.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **OPTIONS[name])
        add_json(protocol)


def run(options: argparse.Namespace) -> None:
    from ...models.encoders.loading import domain_of
    from ..run_record import record_evaluation

    own = {name: getattr(options, name) for name in OPTIONS if hasattr(options, name)}
    if not (options.data or options.val):
        raise UserError("--data is required.")
    domain = domain_of(options.encoder)
    if domain != PROTOCOLS[options.kind][0]:
        fitting = ", ".join(kind for kind, (wanted, *_) in PROTOCOLS.items() if wanted == domain)
        raise UserError(f"{options.encoder} holds an encoder of {domain}. Its protocols are: {fitting}.")
    result = _score_images(options, own) if domain == "images" else _score_table(options, own)
    show(result, options.json)
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in own.items()}
    record = {"data": ", ".join(map(str, options.val or options.data)), **settings, **result}
    record_evaluation(Path(options.encoder), options.kind, record)


def _score_table(options: argparse.Namespace, own: dict[str, object]) -> dict[str, object]:
    from ...common.devices import default_device
    from ...evaluation import table_protocols

    protocol = getattr(table_protocols, options.kind)
    if options.kind in NOTHING_TO_FIT:
        return protocol(options.encoder, options.val or options.data, default_device(), **own)
    if len(options.val) > 1:
        raise UserError(f"`eval {options.kind}` takes one --val.")
    val = options.val[0] if options.val else None
    return protocol(options.encoder, options.data, val, default_device(), **own)


def _score_images(options: argparse.Namespace, own: dict[str, object]) -> dict[str, object]:
    from ...common.devices import default_device
    from ...evaluation.protocols import open_protocol

    untrained = own.pop("untrained", False)
    if options.kind in WHOLE_PICTURES and options.size:
        own["size"] = options.size
        options.size = None
    encoder = open_image_encoder(options)
    protocol = open_protocol(options.kind, encoder, options.data, options.val, default_device(), own)
    result = protocol.score(encoder)
    if untrained:
        result["untrained"] = protocol.score(protocol.baseline())
    return result
