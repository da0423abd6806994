"""Images a second from `api.Loader`, beside the trainer's own feed, and with vertical flips and quarter turns."""

import statistics
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch

import harness
from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.engine.tasks.image_settings import open_feed, preprocessing_for
from viewmill.pipelines.images.sources import open_dataset
from viewmill.pipelines.order import Order

# The set, the recipe, the batch size and further settings.
CASES: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    "2x224-decoding": ("photos", "simclr-imagenet", 32, {"loading.resident": False}),
    "2x224-decoded": ("photos", "simclr-imagenet", 32, {"loading.resident": True}),
    "2x32-decoded": ("cifar10/test", "simclr-cifar", 256, {"loading.resident": True}),
}
TURNED = {"views.both.vertical_flip": 0.5, "views.both.turn": 1.0}
TURN_SECONDS = 0.25


def trainer_batches(data: Path, recipe: str, batch_size: int, settings: dict[str, Any]) -> Iterator[object]:
    config, _ = load_config(recipe, settings)
    source = open_dataset(data).train
    feed = open_feed(config, source, preprocessing_for(config, source), harness.device(), torch.float32, None)
    return (batch.views for batch in feed.batches(Order(len(source), batch_size, config.seed), count()))


def loader_batches(data: Path, recipe: str, batch_size: int, settings: dict[str, Any]) -> Iterator[object]:
    loader = api.Loader(data, recipe, batch_size=batch_size, **settings)
    return (batch.views for _ in count() for batch in loader)


def finished_at() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def batches_per_second(batches: Iterator[object], seconds: float) -> float:
    for _ in range(3):  # what was prefetched during another's turn
        next(batches)
    started = finished_at()
    taken = 0
    for _batch in batches:  # which lives while the next is made, as in a training loop
        taken += 1
        if time.perf_counter() - started > seconds:
            break
    return taken / (finished_at() - started)


def measure(data: Path, recipe: str, batch_size: int, settings: dict[str, Any], rounds: int) -> dict[str, float]:
    contenders = {
        "trainer": trainer_batches(data, recipe, batch_size, settings),
        "loader": loader_batches(data, recipe, batch_size, settings),
        "turned": loader_batches(data, recipe, batch_size, settings | TURNED),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, batches in contenders.items():
            rates[name].append(batch_size * batches_per_second(batches, TURN_SECONDS))

    def ratio(over: str, under: str) -> float:
        return statistics.median(a / b for a, b in zip(rates[over][1:], rates[under][1:], strict=True))

    medians = {f"{name}_per_second": statistics.median(each[1:]) for name, each in rates.items()}
    return medians | {
        "loader_over_trainer": ratio("loader", "trainer"),
        "turned_over_loader": ratio("turned", "loader"),
    }


def main() -> None:
    options = harness.parser(__doc__, CASES, "photos and cifar10").parse_args()
    results = {}
    for case in options.cases or CASES:
        name, *arguments = CASES[case]
        archive, _, split = name.partition("/")
        data = options.data or harness.shared_images(archive) / split
        results[case] = measure(data, *arguments, 5 if options.quick else 12)
    harness.report_scores(results, options.json)


if __name__ == "__main__":
    main()
