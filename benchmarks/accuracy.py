"""How well the tiny recipes learn on CIFAR-10: every method, novel categories, and SimCLR's pairs of augmentations.

Runs never see the test set. Settings and blocks are chosen on a held-out fifth of the training set, and the last
step is scored on the test set. Runs are kept in --out, and one that is finished is not repeated.
"""

import json
import statistics
import time
from functools import cached_property, partial
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import nn

import harness
from viewmill import api
from viewmill.engine.checkpoints import read_latest
from viewmill.engine.configure import load_config
from viewmill.engine.recipes import recipe_names
from viewmill.engine.step import section
from viewmill.evaluation.clustering import agreement, best_clusters
from viewmill.evaluation.features import embed, untrained_baseline
from viewmill.evaluation.knn import USUAL_K, knn_accuracy
from viewmill.evaluation.pairs import LabelledPair
from viewmill.models.encoders.images import ImageEncoder, load_image_encoder
from viewmill.pipelines.images.sources import open_source

NOVEL = "novel-categories"
NOT_FROM_SCRATCH = (NOVEL, "adapt", "distil")
TRANSFORMER_METHODS = ("dinov2", "lejepa", "mae")  # vit_accuracy.py has them
METHODS = [
    name.removesuffix("-tiny")
    for name in recipe_names()
    if name.endswith("-tiny") and not name.startswith(NOT_FROM_SCRATCH + TRANSFORMER_METHODS)
]
PROBED_BY_BLOCK = ("deepcluster", "sela", "rotation", "colourisation", "inpainting")
BLOCKS = (2, 3, 4)
CHOOSING_SAMPLES = 10_000
NOVEL_VARIANTS = {"single-stage": 0.0, "staged": 0.25}
SEEDS = (0, 1, 2)
PLAIN_VIEW = {"area": [1, 1], "aspect": [1, 1], "flip": 0, "jitter": {"p": 0}, "grey": 0}
AUGMENTATIONS = {
    "crop": {"area": [0.3, 1], "aspect": [3 / 4, 4 / 3], "flip": 0.5},
    "colour": {"jitter": {"p": 0.8}, "grey": 0.2},
    "blur": {"blur": {"p": 0.5}},
    "rotation": {"kornia.RandomRotation": {"degrees": 45, "p": 0.75}},
    "noise": {"kornia.RandomGaussianNoise": {"std": 0.1, "p": 0.75}},
    "erasing": {"kornia.RandomErasing": {"scale": [0.1, 0.3], "p": 0.75}},
}
GRID_EPOCHS = 1
GRID_METHOD = {"name": "simclr", "temperature": 0.15}  # with its head, as in the paper's study


class Study:
    def __init__(self, data: Path, out: Path, quick: bool) -> None:
        self.data = data
        self.out = out
        self.device = harness.device()
        self.shortened = {"steps": 10} if quick else {}
        self.samples = 1000 if quick else None
        self.train = open_source(data / "train")

    @cached_property
    def test_pair(self) -> LabelledPair:
        return LabelledPair(self.train, open_source(self.data / "test"))

    def run(self, name: str, recipe: str, data: Path | None = None, **settings: Any) -> dict[str, Any]:
        """Train, and give the run's own scores with the processor time that its steps and start-up took."""
        if self.shortened:
            settings = self.shortened | {key: value for key, value in settings.items() if key != "epochs"}
        started = time.process_time()
        folder = api.train(
            recipe, data or self.data / "train", self.out / name, **{"monitor.evaluations": 0} | settings
        )
        cost = folder / "cost.json"
        if not cost.exists():
            cost.write_text(json.dumps({"core_minutes": (time.process_time() - started) / 60}))
        return json.loads(cost.read_text()) | json.loads((folder / "run.json").read_text())["scores"]

    def knn(
        self, encoder: ImageEncoder, pair: LabelledPair, block: int | None = None, samples: int | None = None
    ) -> float:
        return knn_accuracy(
            *pair.embed(encoder, self.device, self.samples or samples, block), USUAL_K, encoder.knn_temperature
        )

    def at_best_block(self, encoder: ImageEncoder) -> dict[str, float]:
        block = max(
            BLOCKS, key=lambda block: self.knn(encoder, LabelledPair(self.train, None), block, CHOOSING_SAMPLES)
        )
        return {"block": block, "knn": self.knn(encoder, self.test_pair, block)}

    def method(self, name: str) -> dict[str, Any]:
        result = self.run(name, f"{name}-tiny") | {"epochs": load_config(f"{name}-tiny")[0].epochs}
        encoder = load_image_encoder(self.out / name)
        return result | (
            self.at_best_block(encoder) if name in PROBED_BY_BLOCK else {"knn": self.knn(encoder, self.test_pair)}
        )

    def cifar_resnet(self) -> dict[str, Any]:
        """For a GPU."""
        small = {"batch_size": 16, "steps": 2} if self.shortened else {}
        name = "cifar-200-epochs"
        started = time.perf_counter()
        self.run(name, "simclr-cifar", epochs=200, **small)
        seconds = time.perf_counter() - started
        return {
            "seconds": seconds,
            "knn": self.knn(load_image_encoder(self.out / name), self.test_pair),
            "published": "84.8, by lightly, on the official pixels",
        }

    def baselines(self) -> dict[str, Any]:
        self.run("untrained", "simclr-tiny", steps=1)  # only its network and normalisation are used
        encoder = untrained_baseline(load_image_encoder(self.out / "untrained"), self.train, self.device)
        return {
            "raw pixels": {"knn": self.knn(encoder, self.test_pair, 0)},
            "untrained, statistics fitted": self.at_best_block(encoder),
        }

    def novel(self, variant: str) -> dict[str, Any]:
        """Scored on the unlabelled training images, as the papers do, and on the new classes' test images."""
        runs = []
        new_classes = load_config(f"{NOVEL}-tiny")[0].method.new_classes
        for seed in SEEDS:
            name = f"{NOVEL}-{variant}-{seed}"
            run = self.run(name, f"{NOVEL}-tiny", seed=seed, **{"method.pseudo_from": NOVEL_VARIANTS[variant]})
            train, test = self.test_pair.embed(load_image_encoder(self.out / name), self.device, self.samples)
            head = section(read_latest(self.out / name)[0], "method/cluster_head.")
            new = test.rows(test.labels >= len(self.train.classes) - new_classes)
            clusters = nn.functional.linear(new.features.cpu(), **head).argmax(1)
            runs.append(
                run
                | {
                    "test_acc": agreement(clusters, new.labels)["acc"],
                    "knn": knn_accuracy(train, test, USUAL_K, 0.1),
                }
            )
        means = {name: statistics.mean(run[name] for run in runs) for name in runs[0]}
        return means | {"acc_by_seed": [run["cluster_acc"] for run in runs]}

    def novel_baseline(self) -> dict[str, float]:
        """k-means on the new classes, with the same network trained for as many steps on the labelled half alone."""
        config = load_config(f"{NOVEL}-tiny")[0]
        old = self.train.labels < len(self.train.classes) - config.method.new_classes
        rows = [
            f"{self.train.path.absolute() / self.train.name(image)},{self.train.labels[image]}"
            for image in np.flatnonzero(old)
        ]
        self.out.mkdir(parents=True, exist_ok=True)
        listing = self.out / "labelled-half.csv"
        listing.write_text("\n".join(rows))
        self.run(
            f"{NOVEL}-baseline",
            f"{NOVEL}-tiny",
            listing,
            method=Supervised,
            epochs=2 * config.epochs,
            **{"views.plain": None},
        )
        ids, features = embed(
            load_image_encoder(self.out / f"{NOVEL}-baseline"),
            self.train,
            self.device,
            np.flatnonzero(~old)[:: 25 if self.shortened else 1],
        )
        return agreement(best_clusters(features, config.method.new_classes), ids.new_tensor(self.train.labels)[ids])

    def grid(self) -> dict[str, float]:
        scores = {}
        for first, second in combinations_with_replacement(AUGMENTATIONS, 2):
            view = PLAIN_VIEW | AUGMENTATIONS[first] | AUGMENTATIONS[second]
            name = f"grid-{first}-{second}"
            self.run(
                name,
                "parts/tiny",
                method=GRID_METHOD,
                epochs=GRID_EPOCHS,
                **{f"views.both.{key}": value for key, value in view.items()},
            )
            scores[first, second] = self.knn(
                load_image_encoder(self.out / name), self.test_pair, samples=CHOOSING_SAMPLES
            )
        draw_grid(scores, self.out / "augmentation-pairs.png")
        return {" + ".join(pair): score for pair, score in scores.items()}


class Supervised(api.Method):
    view_count = 1

    def __init__(self, config: Any, backbone: Any, setup: Any) -> None:
        super().__init__(config, backbone, setup)
        self.head = nn.Linear(backbone.width, int(setup.labels.max()) + 1)
        self.register_buffer("labels", setup.labels.long(), persistent=False)

    def forward(self, batch: Any) -> api.Output:
        return api.Output(
            nn.functional.cross_entropy(self.head(self.backbone(batch.stacks[0])), self.labels[batch.ids])
        )


def draw_grid(scores: dict[tuple[str, str], float], path: Path) -> None:
    names = list(AUGMENTATIONS)
    figure = Figure((5.5, 4.6), layout="constrained")
    table = np.array([[scores.get((row, column), scores.get((column, row))) for column in names] for row in names])
    axes = figure.subplots()
    axes.imshow(table)
    for (row, column), score in np.ndenumerate(table):
        axes.text(
            column,
            row,
            f"{score:.1f}",
            ha="center",
            va="center",
            color="black" if score > (table.min() + table.max()) / 2 else "white",
        )
    axes.set(xticks=range(len(names)), yticks=range(len(names)), xticklabels=names, yticklabels=names)
    axes.set_title("SimCLR: kNN accuracy (%) by pair of augmentations", fontsize=11)
    figure.savefig(path, dpi=100)


def main() -> None:
    others = {
        "baselines": Study.baselines,
        **{variant: partial(Study.novel, variant=variant) for variant in NOVEL_VARIANTS},
        "novel-baseline": Study.novel_baseline,
        "grid": Study.grid,
    }
    usual = {name: partial(Study.method, name=name) for name in METHODS} | others
    cases = usual | {"cifar-200-epochs": Study.cifar_resnet}
    parser = harness.parser(__doc__, cases, "cifar10")
    parser.add_argument("--out", type=Path, help="default: runs/accuracy")
    options = parser.parse_args()
    out = options.out or Path("runs", "accuracy-quick" if options.quick else "accuracy")
    study = Study(options.data or harness.shared_images("cifar10"), out, options.quick)
    chosen = options.cases or (["simclr", "baselines"] if options.quick else usual)
    harness.report_scores({case: cases[case](study) for case in chosen}, options.json)


if __name__ == "__main__":
    main()
