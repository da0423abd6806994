"""`viewmill curate --keep 0.2` on CIFAR-10's training set skewed 50 to 1, with 500 copies added.

The classes shrink in their usual order, as in CIFAR-10-LT, unless --shuffle draws another.
Its settings were chosen on sets of mostly other images, skewed 40 to 1, in twelve orders. This one was among them.
"""

import csv
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from duplicates import CHANGES, write_copy

import harness
from viewmill import api
from viewmill.engine.process import tune_process
from viewmill.pipelines.images.sources import open_source

SKEW = 50
COPIES = 500
KEEP = 0.2


def plant(data: Path, folder: Path, largest: int, shuffle: int | None) -> tuple[dict[str, int], dict[str, str]]:
    """Fill `folder`, and give each class's size and each copy's original."""
    generator = np.random.default_rng(shuffle or 0)
    classes = sorted(path.name for path in data.iterdir())
    if shuffle is not None:
        generator.shuffle(classes)
    sizes = {name: round(largest / SKEW ** (place / (len(classes) - 1))) for place, name in enumerate(classes)}
    names = []
    for name, size in sizes.items():
        (folder / name).mkdir(parents=True)
        for path in sorted((data / name).iterdir())[:size]:
            (folder / name / path.name).symlink_to(path)
            names.append(f"{name}/{path.name}")
    originals = {}
    for number, name in enumerate(generator.choice(names, COPIES, replace=False).tolist()):
        stem = folder / Path(name).parent / f"copy-{number}"
        copy = write_copy(folder / name, CHANGES[number % len(CHANGES)], stem, generator)
        originals[f"{stem.parent.name}/{copy}"] = name
    return sizes, originals


def main() -> None:
    parser = harness.parser(__doc__, ["cifar10"])
    parser.add_argument("--model", help="default: the command's own")
    parser.add_argument("--shuffle", type=int, metavar="SEED", help="of the classes' order")
    options = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        largest = 1000 if options.quick else 5000
        sizes, originals = plant(harness.shared_images("cifar10") / "train", folder / "data", largest, options.shuffle)
        started = time.process_time()
        curated = api.curate(
            folder / "data", folder / "kept.csv", options.model, keep=KEEP, dropped=folder / "dropped.csv"
        )
        seconds = time.process_time() - started
        kept = open_source(folder / "kept.csv")
        with (folder / "dropped.csv").open(newline="") as file:
            copies = {row["name"] for row in csv.DictReader(file) if row["reason"] == "copy"}
        kept_names = {os.path.relpath(name, folder / "data") for name in kept.names()}
    counts = Counter(kept.classes[label] for label in kept.labels)
    result = {
        "images": curated.images,
        "kept": curated.kept,
        "copies": {
            "added": COPIES,
            "found": sum(not copies.isdisjoint(pair) for pair in originals.items()),
            "kept beside their original": sum(kept_names.issuperset(pair) for pair in originals.items()),
            "others dropped as copies": len(copies - {*originals, *originals.values()}),
        },
        "classes": {name: f"{size} to {counts[name]}" for name, size in sizes.items()},
        "largest over smallest": max(counts.values()) / max(min(counts[name] for name in sizes), 1),
        "cpu_seconds": seconds,
    }
    harness.report_scores({"cifar10": result}, options.json)


if __name__ == "__main__":
    main()
