"""Text, graphs and interactions: samples a second through the views alone, and through whole training steps."""

import tempfile
from collections import deque
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np

import harness
import per_sample
import text_graph_peers
import training
from harness import OURS, Figures
from viewmill.engine.configure import load_config
from viewmill.engine.loop import Training
from viewmill.pipelines.text.files import TextFile

DISTILBERT = "distilbert/distilbert-base-uncased"
SENTENCES, PAIRS = "text/stsb/train.csv.gz", "interactions/lastfm/train.txt.gz"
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


def views(method: str, data: Path, scratch: Path, rounds: int) -> Figures:
    run = Training(*load_config(f"{method}-base", {"data": data, "out": scratch}))
    task, size = run.task, run.config.batch_size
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
    batches, repeats = task.batches(run.order, count()), 1 if method == "sgl" else steps
    plain = {name: lambda call=call: [call() for _ in range(repeats)] for name, call in plain.items()}
    figures = harness.compare({OURS: lambda: deque(islice(batches, steps), 0), **plain}, rounds, size * steps)
    return {name: {key: value for key, value in each.items() if key != "ms"} for name, each in figures.items()}


def generated_pairs(path: Path) -> Path:
    """The size of Yelp2018, with a long tail of items."""
    generator, pairs = np.random.default_rng(0), 1_200_000
    np.savetxt(path, np.c_[generator.integers(32_000, size=pairs), 38_000 * generator.random(pairs) ** 2], "%d", ",")
    return path


def steps(method: str, data: Path, scratch: Path, rounds: int) -> Figures:
    name, arguments = ("sentence-transformers", [DISTILBERT]) if method == "simcse" else ("torch-geometric", [])
    racers = {
        OURS: partial(training.ours, f"{method}-base", {"data": data, "out": scratch / "run"}, False),
        name: partial(getattr(text_graph_peers, method), data, *arguments),
    }
    return harness.race(racers, rounds, 2.0, ["viewmill.engine.loop"])


def main() -> None:
    options, results = harness.parser(__doc__, VIEWS | STEPS).parse_args(), {}
    for case in options.cases or (
        ["views, graphcl", "views, sgl", "training, sgl"] if options.quick else VIEWS | STEPS
    ):
        method, name = (VIEWS | STEPS)[case]
        with tempfile.TemporaryDirectory() as scratch:
            data = harness.shared(name) if name else generated_pairs(Path(scratch, "pairs.csv"))
            results[case] = (views if case in VIEWS else steps)(method, data, Path(scratch), 3 if options.quick else 5)
    harness.report(results, options.json)


if __name__ == "__main__":
    main()
