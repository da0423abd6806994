"""Precision and recall of `viewmill duplicates`, on 1,000 images with 100 resized, recompressed or cropped copies.

The rule's thresholds were chosen on other draws from cifar10 and characters, and on the test split of aerial.
A set's own near copies count as false pairs.
"""

import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import harness
from viewmill.evaluation.duplicates import find_duplicates
from viewmill.models.encoders.images import IMAGENET, ImageEncoder, load_image_encoder
from viewmill.pipelines.images.sources import open_source

SETS = {
    "flowers": "flowers/train",
    "aerial": "aerial/train",
    "photos": "photos",
    "characters": "characters/train",
    "cifar10": "cifar10/train",
}
IMAGES = 1000
COPIES = 100
SIZE = 64
CHANGES = ("resize", "recompress", "crop", "all three")


def write_copy(original: Path, change: str, stem: Path, generator: np.random.Generator) -> str:
    """Resizing keeps 50 to 90% of each side, JPEG's quality is 30 to 75, and a crop takes up to 10% off each edge."""
    image = Image.open(original).convert("RGB")
    if change in ("crop", "all three"):
        left, top, right, bottom = (generator.uniform(0, 0.1, 4) * np.tile(image.size, 2)).round()
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if change in ("resize", "all three"):
        scale = generator.uniform(0.5, 0.9)
        image = image.resize((round(scale * image.width), round(scale * image.height)))
    quality = int(generator.integers(30, 76)) if change in ("recompress", "all three") else 90
    path = stem.with_suffix(".jpg")
    image.save(path, quality=quality)
    return path.name


def plant(data: Path, folder: Path, seed: int) -> set[frozenset[str]]:
    """Fill `folder` with images and copies, and give the true pairs. Files that the set itself repeats are left out."""
    generator = np.random.default_rng(seed)
    names = generator.permutation(open_source(data).names())[: 2 * IMAGES]
    originals = list({(data / name).read_bytes(): data / name for name in names}.values())[:IMAGES]
    truth = set()
    for number, original in enumerate(originals):
        name = f"{number}{original.suffix}"
        shutil.copyfile(original, folder / name)
        if number < COPIES:
            copy = write_copy(original, CHANGES[number % len(CHANGES)], folder / f"{number}-copy", generator)
            truth.add(frozenset([name, copy]))
    return truth


def score(encoder: ImageEncoder, folder: Path, truth: set[frozenset[str]]) -> dict[str, float]:
    started = time.process_time()
    duplicates, images = find_duplicates(encoder, open_source(folder), harness.device())
    found = {frozenset([duplicate.first, duplicate.second]) for duplicate in duplicates}
    return {
        "images": images,
        "precision": 100 * len(found & truth) / max(len(found), 1),
        "recall": 100 * len(found & truth) / len(truth),
        "cpu_seconds": time.process_time() - started,
    }


def main() -> None:
    parser = harness.parser(__doc__, SETS)
    parser.add_argument("--models", nargs="+", default=["timm/resnet18.a1_in1k"], help="beside a random network")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(0)
    encoders = {"random weights": ImageEncoder.untrained("small", replace(IMAGENET, size=32)).check_sizes()}
    if not options.quick:
        encoders |= {name: load_image_encoder(name, size=SIZE) for name in options.models}
    results = {}
    for case in options.cases or SETS:
        name, *split = SETS[case].split("/")
        with tempfile.TemporaryDirectory() as folder:
            truth = plant(harness.shared_images(name).joinpath(*split), Path(folder), options.seed)
            results[case] = {model: score(encoder, Path(folder), truth) for model, encoder in encoders.items()}
    harness.report_scores(results, options.json)


if __name__ == "__main__":
    main()
