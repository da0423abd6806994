"""Score a run or a public model."""

import argparse
from pathlib import Path
from typing import Any

from .options import add_encoder, add_json, open_encoder, positive, show

OPTIONS: dict[str, dict[str, Any]] = {
    "block": {"type": int, "help": "probe this block, counted from 1, instead of the output; 0 is the raw pixels"},
    "k": {"type": positive, "help": "neighbours (200)"},
    "temperature": {"type": float, "help": "of their votes (0.07; 0.1 for views up to 64 px)"},
    "epochs": {"type": positive},
    "augmented": {"action": "store_true", "help": "train on fresh crops, as papers do, instead of cached features"},
    "percent": {"type": float, "nargs": "+", "help": "of the labels (1 10)"},
    "lr": {"type": float, "help": "the backbone's (0.0001)"},
}
PROTOCOLS = {
    "knn": ("weighted nearest neighbours", "block", "k", "temperature"),
    "linear": ("a linear probe, at many rates in one pass", "block", "epochs", "augmented"),
    "finetune": ("fine-tuning on a share of the labels", "percent", "epochs", "lr"),
    "cluster": ("k-means against the labels: ACC, NMI and ARI", "block"),
    "segment": ("a linear probe on pixels: mean IoU", "block", "epochs"),
    "detect": ("Faster or Mask R-CNN on VOC or COCO annotations: mAP", "epochs", "lr"),
}
WHOLE_PICTURES = ("segment", "detect")  # for these, --size is the shorter side


def arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="PROTOCOL")
    for kind, (meaning, *names) in PROTOCOLS.items():
        protocol = kinds.add_parser(kind, help=meaning, description=meaning)
        add_encoder(protocol)
        protocol.add_argument("--data", type=Path, required=True, metavar="TRAIN")
        protocol.add_argument("--val", type=Path, metavar="TEST", help="default: a part of --data")
        protocol.add_argument(
            "--untrained", action="store_true", help="also score the same network with random weights"
        )
        for name in names:
            protocol.add_argument(f"--{name}", default=argparse.SUPPRESS, **OPTIONS[name])
        add_json(protocol)


def run(options: argparse.Namespace) -> None:
    from ...evaluation.encoder import default_device
    from ...evaluation.protocols import open_protocol
    from ..run_folder import record_evaluation

    own = {name: getattr(options, name) for name in OPTIONS if hasattr(options, name)}
    if options.kind in WHOLE_PICTURES and options.size:
        own["size"], options.size = options.size, None
    encoder = open_encoder(options)
    protocol = open_protocol(options.kind, options.data, options.val, default_device(), own)
    result = protocol.score(encoder)
    if options.untrained:
        result["untrained"] = protocol.score(protocol.baseline(encoder))
    show(result, options.json)
    record_evaluation(Path(options.encoder), options.kind, {"data": str(options.val or options.data), **own, **result})
