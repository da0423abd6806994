"""How much `adapt` and `distil` improve public weights on a few thousand images, and what the teacher's cache saves.

Training uses no labels, and never sees the test set. Each score is kNN with k = 20. Runs are kept in --out, and one
that is finished is not repeated. The public models are downloaded.
"""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import harness
from viewmill import api
from viewmill.evaluation.knn import knn_accuracy
from viewmill.evaluation.pairs import LabelledPair
from viewmill.models.encoders.images import load_image_encoder
from viewmill.pipelines.images.sources import open_source

K = 20
RESNET = "timm/resnet18.a1_in1k"
DINOV2 = "facebook/dinov2-small"


@dataclass(frozen=True)
class Case:
    data: str
    recipe: str
    size: int
    epochs: int
    weights: str = RESNET
    settings: dict[str, Any] = field(default_factory=dict)


SMALL_CROPS = {"views.both.area": [0.35, 1], "method.relation_weight": 2}
CASES = {
    "flowers": Case("flowers", "distil", 96, 10),
    "aerial": Case("aerial", "adapt", 64, 20),
    "characters": Case("characters", "adapt", 64, 20),
    "aerial-dinov2": Case("aerial", "adapt", 112, 1, DINOV2, {"batch_size": 32}),
    "flowers-small-crops": Case("flowers", "distil", 96, 10, settings=SMALL_CROPS),
    "flowers-live-teacher": Case("flowers", "distil", 96, 10, settings=SMALL_CROPS | {"method.cache_gib": 0}),
}


def measure(case: Case, data: Path, out: Path, quick: bool = False) -> dict[str, float]:
    """The scores of the starting weights and of the result, and the processor time of the whole run."""
    length = {"steps": 2, "batch_size": 16} if quick else {"epochs": case.epochs}
    settings = {"weights": case.weights, "image_size": case.size, "monitor.evaluations": 0} | length | case.settings
    started = time.process_time()
    api.train(case.recipe, data / "train", out, **settings)
    cost = out / "cost.json"
    if not cost.exists():
        cost.write_text(json.dumps({"epochs": case.epochs, "core_minutes": (time.process_time() - started) / 60}))

    pair = LabelledPair(open_source(data / "train"), open_source(data / "test"))
    scores = {}
    for name, weights in {"start": case.weights, "knn": out}.items():
        encoder = load_image_encoder(weights, size=case.size)
        features = pair.embed(encoder, harness.device(), 200 if quick else None)
        scores[name] = knn_accuracy(*features, K, encoder.knn_temperature)
    return scores | json.loads(cost.read_text())


def main() -> None:
    parser = harness.parser(__doc__, CASES)
    parser.add_argument("--out", type=Path, help="default: runs/adapting")
    options = parser.parse_args()
    out = options.out or Path("runs", "adapting-quick" if options.quick else "adapting")
    results = {}
    for name in options.cases or (["aerial"] if options.quick else CASES):
        case = CASES[name]
        results[name] = measure(case, harness.shared_images(case.data), out / name, options.quick)
    harness.report_scores(results, options.json)


if __name__ == "__main__":
    main()
