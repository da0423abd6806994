"""Text, graphs and interactions: samples a second through the views alone, and through whole training steps."""

import csv
import tempfile
from collections import deque
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch

import harness
import per_sample
import text_graph_peers
import training
from harness import OURS, Figures
from viewmill.engine.configure import load_config
from viewmill.engine.loop import Training
from viewmill.engine.tasks.interactions import InteractionTask
from viewmill.pipelines.text.files import TextFile

DISTILBERT = "distilbert/distilbert-base-uncased"
SENTENCES = "text/stsb/train.csv.gz"
PAIRS = "interactions/lastfm/train.txt.gz"
VIEWS = {
    **{f"views, {name}": (name, SENTENCES) for name in ("simcse", "clear", "eda")},
    "views, graphcl": ("graphcl", "graphs/PROTEINS"),
    "views, gcc": ("gcc", "graphs/usa-airports"),
    "views, sgl": ("sgl", PAIRS),
}
STEPS = {
    "training, simcse": ("simcse", SENTENCES),
    **{f"training, graphcl on {name}": ("graphcl", f"graphs/{name}") for name in ("PROTEINS", "NCI1")},
    "training, sgl": ("sgl", PAIRS),
    "training, sgl on a million pairs": ("sgl", None),
}
READING = "reading 3 million pairs"


def views(method: str, data: Path, scratch: Path, rounds: int) -> Figures:
    run = Training(*load_config(f"{method}-base", {"data": data, "out": scratch}))
    task = run.task
    size = run.config.batch_size
    task.open_loader(scratch)
    steps = task.feed.steps_at_once(run.order)  # a call of ours is timed over all that it makes together
    if method == "sgl":
        plain = {"per sample": per_sample.sgl(task.backbone.links, task.backbone.users, size)}
    elif method == "gcc":
        solvers = {"per sample": False, "per sample, dense solver": True}
        plain = {name: per_sample.gcc(task.file.links, size, dense) for name, dense in solvers.items()}
    elif method == "graphcl":
        plain = {"per sample": per_sample.graphcl(task.file.graphs(task.file.kinds()), size)}
    else:
        plain = {"per sample": per_sample.text(TextFile(data).sentences(), DISTILBERT, method, size)}
    batches = task.batches(run.order, count())
    repeats = 1 if method == "sgl" else steps
    plain = {name: lambda call=call: [call() for _ in range(repeats)] for name, call in plain.items()}
    figures = harness.compare({OURS: lambda: deque(islice(batches, steps), 0), **plain}, rounds, size * steps)
    return {name: {key: value for key, value in each.items() if key != "ms"} for name, each in figures.items()}


def generated_pairs(path: Path, pairs: int = 1_200_000) -> Path:
    """By default the size of Yelp2018, with a long tail of items."""
    generator = np.random.default_rng(0)
    np.savetxt(path, np.c_[generator.integers(32_000, size=pairs), 38_000 * generator.random(pairs) ** 2], "%d", ",")
    return path


def steps(method: str, data: Path, scratch: Path, rounds: int) -> Figures:
    name, arguments = ("sentence-transformers", [DISTILBERT]) if method == "simcse" else ("torch-geometric", [])
    settings = {"data": data, "out": scratch / "run", "steps": 10**7}  # so that the run outlasts the race
    racers = {
        OURS: partial(training.ours, f"{method}-base", settings, False),
        name: partial(getattr(text_graph_peers, method), data, *arguments),
    }
    return harness.race(racers, rounds, 2.0, ["viewmill.engine.loop"])


def reading(scratch: Path, rounds: int) -> Figures:
    """From the file to a feed that is ready to train, against only numbering the ids with Python's csv module."""
    pairs = 3_000_000
    data = generated_pairs(scratch / "pairs.csv", pairs)
    config, _ = load_config("sgl-base", {"data": data, "out": scratch})

    def ours() -> None:
        task = InteractionTask(config, harness.device(), torch.float32, None)
        task.fingerprint()
        task.open_loader(scratch)

    def plain() -> None:
        users: dict[str, int] = {}
        items: dict[str, int] = {}
        with data.open() as file:
            rows = csv.reader(file)
            sorted({(users.setdefault(user, len(users)), items.setdefault(item, len(items))) for user, item in rows})

    return harness.compare({OURS: ours, "csv and dicts": plain}, rounds, pairs, warm=False)


def main() -> None:
    cases = [*VIEWS, *STEPS, READING]
    options = harness.parser(__doc__, cases).parse_args()
    usual = ["views, graphcl", "views, sgl", "training, sgl"] if options.quick else cases
    rounds = 3 if options.quick else 5
    results = {}
    for case in options.cases or usual:
        with tempfile.TemporaryDirectory() as scratch:
            if case == READING:
                results[case] = reading(Path(scratch), rounds)
                continue
            method, name = (VIEWS | STEPS)[case]
            data = harness.shared(name) if name else generated_pairs(Path(scratch, "pairs.csv"))
            measure = views if case in VIEWS else steps
            results[case] = measure(method, data, Path(scratch), rounds)
    harness.report(results, options.json)


if __name__ == "__main__":
    main()
