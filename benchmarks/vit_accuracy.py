"""How well the small ViT learns on CIFAR-10: DINOv2, LeJEPA and MAE, dropping tokens, and Muon against AdamW.

Rates are chosen on a held-out fifth of the training set. Runs are kept in --out, and a finished one is not repeated.
"""

from functools import partial
from pathlib import Path
from typing import Any

import harness
from accuracy import CHOOSING_SAMPLES, Study
from viewmill.engine.process import tune_process
from viewmill.evaluation.finetune import finetune
from viewmill.evaluation.pairs import LabelledPair
from viewmill.models.encoders.images import ImageEncoder, load_image_encoder

tune_process()  # as the command line does
LABELLED_SHARE = 0.1
FINETUNING_EPOCHS = 20
FINETUNING_RATES = (3e-4, 1e-3)
OPTIMISER_RATES = {"adamw": (0.001, 0.002, 0.004), "muon": (0.003, 0.006, 0.012)}
NO_DROPPING = {"drop_tokens.first": 0, "drop_tokens.last": 0}


def scored_run(study: Study, name: str, recipe: str, **settings: Any) -> dict[str, float]:
    cost = study.run(name, recipe, **settings)
    return cost | {"knn": study.knn(load_image_encoder(study.out / name), study.test_pair)}


def method(study: Study, name: str) -> dict[str, float]:
    result = scored_run(study, name, f"{name}-tiny")
    untrained = load_image_encoder(study.out / name).untrained_twin()
    return result | {"untrained_knn": study.knn(untrained, study.test_pair)}


def finetuned(study: Study, encoder: ImageEncoder) -> dict[str, float]:
    def score(pair: LabelledPair, rate: float) -> float:
        epochs = 1 if study.shortened else FINETUNING_EPOCHS
        return finetune(encoder, pair, LABELLED_SHARE, study.device, epochs, rate)["top1"]

    rate = max(FINETUNING_RATES, key=partial(score, LabelledPair(study.train, None)))
    return {"lr": rate, "top1": score(study.test_pair, rate)}


def mae(study: Study) -> dict[str, Any]:
    result = scored_run(study, "mae", "mae-tiny")
    encoder = load_image_encoder(study.out / "mae")
    return result | {
        "fine-tuned": finetuned(study, encoder),
        "from scratch": finetuned(study, encoder.untrained_twin()),
    }


def dropping(study: Study) -> dict[str, Any]:
    return {
        "all tokens, 1 epoch": scored_run(study, "all-tokens-briefly", "simclr-vit", epochs=1, **NO_DROPPING),
        "all tokens, 2 epochs": scored_run(study, "all-tokens", "simclr-vit", epochs=2, **NO_DROPPING),
        "dropping, 4 epochs": scored_run(study, "dropping", "simclr-vit"),
    }


def muon(study: Study) -> dict[str, Any]:
    """An epoch of SimCLR with patches of 8 px, at each optimiser's best rate."""
    results = {}
    for optimiser, rates in OPTIMISER_RATES.items():
        runs = {}
        for rate in rates:
            name = f"{optimiser}-{rate}"
            settings = {"optimiser.name": optimiser, "optimiser.lr": rate, "backbone_options.patch_size": 8}
            runs[name] = study.run(name, "simclr-vit", epochs=1, **settings, **NO_DROPPING)
        encoders = {name: load_image_encoder(study.out / name) for name in runs}
        held_out = partial(study.knn, pair=LabelledPair(study.train, None), samples=CHOOSING_SAMPLES)
        best = max(runs, key=lambda name: held_out(encoders[name]))
        results[best] = runs[best] | {"knn": study.knn(encoders[best], study.test_pair)}
    return results


CASES = {
    "dinov2": partial(method, name="dinov2"),
    "lejepa": partial(method, name="lejepa"),
    "mae": mae,
    "dropping": dropping,
    "muon": muon,
}


def main() -> None:
    parser = harness.parser(__doc__, CASES, "cifar10")
    parser.add_argument("--out", type=Path, help="default: runs/vit-accuracy")
    options = parser.parse_args()
    out = options.out or Path("runs", "vit-accuracy-quick" if options.quick else "vit-accuracy")
    study = Study(options.data or harness.shared_images("cifar10"), out, options.quick)
    chosen = options.cases or (["lejepa"] if options.quick else CASES)
    harness.report_scores({case: CASES[case](study) for case in chosen}, options.json)


if __name__ == "__main__":
    main()
