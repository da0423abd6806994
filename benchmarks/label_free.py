"""How well RankMe and LiDAR rank eight short SimCLR runs on CIFAR-10: their rank correlation with kNN accuracy.

Each run changes one thing in a plain recipe. kNN has 10,000 training images as its bank, and scores the test set.
"""

import tempfile
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

import harness
from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.engine.process import tune_process
from viewmill.evaluation.knn import knn_accuracy
from viewmill.evaluation.label_free import embed_sample
from viewmill.evaluation.pairs import LabelledPair
from viewmill.models.encoders.images import load_image_encoder
from viewmill.pipelines.images.sources import open_source

RECIPE = "base: parts/tiny\nmethod: {name: simclr, temperature: 0.15}"
STEPS = 160
SCORED = 10_000


def variants(path: Path, steps: int) -> dict[str, dict[str, Any]]:
    recipe, _ = load_config(path)
    return {
        "the recipe": {},
        "a quarter of the steps": {"steps": steps // 4},
        "twice the steps": {"steps": 2 * steps},
        "a tenth of the rate": {"optimiser.lr": recipe.optimiser.lr / 10},
        "ten times the rate": {"optimiser.lr": recipe.optimiser.lr * 10},
        "temperature 1": {"method.temperature": 1.0},
        "no colour changes": {"views": {name: {"jitter": {"p": 0}, "grey": 0} for name in recipe.views}},
        "hardly any cropping": {"views": {name: {"area": [0.9, 1]} for name in recipe.views}},
    }


def main() -> None:
    options = harness.parser(__doc__, ["cifar10"]).parse_args()
    tune_process()
    data = harness.shared_images("cifar10")
    device = harness.device()
    pair = LabelledPair(open_source(data / "train"), open_source(data / "test"))
    steps = 8 if options.quick else STEPS
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "plain.yaml")
        recipe.write_text(RECIPE)
        for name, changes in variants(recipe, steps).items():
            settings = {"steps": steps, "compile": False, "monitor.evaluations": 0} | changes
            encoder = load_image_encoder(api.train(recipe, data / "train", Path(folder, name), **settings))
            scores = embed_sample(encoder, pair.train, device).scores()
            bank, val = pair.embed(encoder, device, 1000 if options.quick else SCORED)
            knn = knn_accuracy(bank, val, temperature=encoder.knn_temperature)
            runs[name] = {"knn_top1": knn, "rankme": scores.rankme, "lidar": scores.lidar}
    correlations = {}
    for score in ("rankme", "lidar"):
        found = spearmanr([run["knn_top1"] for run in runs.values()], [run[score] for run in runs.values()])
        correlations[score] = float(found.statistic)
    harness.report_scores({"runs": runs, "spearman": correlations}, options.json)


if __name__ == "__main__":
    main()
