"""How long simclr-tiny takes to the kNN accuracy that lightly's loops reach with the same recipe and a decoded set.

Every run's length is fixed beforehand, and its decoding counts. Ours runs somewhat shorter and somewhat longer than
lightly, and its time to lightly's accuracy is interpolated between the two. Figures are means over the seeds.
"""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import harness
from harness import OURS
from lightly_loop import EAGER_LOOPS, LOOPS
from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.engine.process import tune_process
from viewmill.engine.tasks.image_settings import measured_preprocessing
from viewmill.evaluation.knn import knn_accuracy
from viewmill.evaluation.pairs import LabelledPair
from viewmill.models.encoders.images import ImageEncoder, load_image_encoder
from viewmill.models.vision import Architecture
from viewmill.pipelines.images.sources import open_source

RECIPE = "simclr-tiny"
OUR_LENGTHS = {f"{OURS}, shorter": 0.8, f"{OURS}, longer": 1.25}  # as multiples of lightly's steps
CLOCKS = ("seconds", "cpu_seconds")
WARMUP_STEPS = 3
Scores = dict[str, float]


def cpu_seconds() -> float:
    """Of this process and of its children that have ended, such as a DataLoader's workers."""
    used = os.times()
    return used.user + used.system + used.children_user + used.children_system


class Contest:
    def __init__(self, data: Path, scored_samples: int | None) -> None:
        self.data = data
        self.source = open_source(data / "train")
        self.pair = LabelledPair(self.source, open_source(data / "test"))
        self.scored_samples = scored_samples

    def ours(self, settings: dict[str, Any]) -> ImageEncoder:
        with tempfile.TemporaryDirectory() as run:
            api.train(RECIPE, self.data / "train", run, monitor={"evaluations": 0}, **settings)
            return load_image_encoder(run)

    def lightly(self, name: str, settings: dict[str, Any]) -> ImageEncoder:
        config, _ = load_config(RECIPE, settings)
        files = [str(self.data / "train" / image) for image in self.source.names()]
        backbone = LOOPS[name].train(config, files, lambda _: None)
        return ImageEncoder(backbone, Architecture(config.backbone), measured_preprocessing(config, self.source))

    def measure(self, train: Callable[[dict[str, Any]], ImageEncoder], **settings: Any) -> Scores:
        torch.compiler.reset()  # each run compiles, from the cache on disk
        started = time.perf_counter()
        cpu_started = cpu_seconds()
        encoder = train(settings)
        times = {"seconds": time.perf_counter() - started, "cpu_seconds": cpu_seconds() - cpu_started}
        features = self.pair.embed(encoder, harness.device(), self.scored_samples)
        return times | {"knn": knn_accuracy(*features, temperature=encoder.knn_temperature)}


def times_sooner(peer: Scores, shorter: Scores, longer: Scores) -> Scores:
    """By each clock. It is empty if we did not reach the peer's accuracy, and too low if both our runs passed it."""
    if peer["knn"] > longer["knn"]:
        return {}
    accuracies = [min(shorter["knn"], longer["knn"]), longer["knn"]]
    return {
        clock: peer[clock] / float(np.interp(peer["knn"], accuracies, [shorter[clock], longer[clock]]))
        for clock in CLOCKS
    }


def main() -> None:
    parser = harness.parser(__doc__, LOOPS, "cifar10")
    parser.add_argument("--steps", type=int, default=200, help="the length of lightly's runs")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    options = parser.parse_args()
    tune_process()  # as the command line does; lightly gains from it too
    contest = Contest(options.data or harness.shared_images("cifar10"), 2000 if options.quick else None)
    steps = 20 if options.quick else options.steps
    peers = options.cases or EAGER_LOOPS  # so short a run does not repay its compilation
    contenders = {name: (partial(contest.lightly, name), steps) for name in peers}
    contenders |= {name: (contest.ours, round(share * steps)) for name, share in OUR_LENGTHS.items()}
    for name in [*peers, next(iter(OUR_LENGTHS))]:  # untimed, to import the libraries and fill their caches
        train, _ = contenders[name]
        train({"steps": WARMUP_STEPS})

    runs: dict[str, list[Scores]] = defaultdict(list)
    for seed in range(1 if options.quick else options.seeds):
        for name, (train, length) in contenders.items():
            runs[name].append(contest.measure(train, steps=length, seed=seed))
    means = {
        name: {figure: statistics.mean(run[figure] for run in seeds) for figure in seeds[0]}
        for name, seeds in runs.items()
    }
    ours = [means[name] for name in OUR_LENGTHS]
    ratios = {f"times sooner than {name}": times_sooner(means[name], *ours) for name in peers}
    harness.report_scores(means | ratios, options.json)


if __name__ == "__main__":
    main()
