"""How long simclr-tiny, with its resolution ramp, takes to the kNN accuracy that lightly's loop has after ten minutes.

lightly gets the same backbone, precision, views, temperature and optimiser, with a schedule that ends on time.
Ours starts afresh with more epochs until a run ends at or above that accuracy; that run's whole time counts.
"""

import tempfile
import time
from dataclasses import replace
from itertools import count

import harness
import training
from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.evaluation.knn import knn_accuracy
from viewmill.evaluation.pairs import LabelledPair
from viewmill.models.encoders.images import IMAGENET, ImageEncoder, load_image_encoder
from viewmill.models.vision import Architecture
from viewmill.pipelines.images.sources import open_source

RECIPE = "simclr-tiny"
RAMP = {"first": 0.5, "until": 0.6}
GROWTH = 1.3  # of the steps, from one try to the next


def main() -> None:
    from lightly.transforms import SimCLRTransform

    options = harness.parser(__doc__, [], "cifar10").parse_args()
    data = options.data or harness.shared_images("cifar10")
    config, _ = load_config(RECIPE)
    view = config.views["both"]
    seconds = 5 if options.quick else 600
    source = open_source(data / "train")
    pair = LabelledPair(source, open_source(data / "test"))
    seen: list[int] = []

    def knn(encoder: ImageEncoder) -> float:
        features = pair.embed(encoder, harness.device(), 2000 if options.quick else None)
        return knn_accuracy(*features, temperature=encoder.knn_temperature)

    same_view = SimCLRTransform(
        32, cj_strength=0.5, min_scale=view.area[0], random_gray_scale=view.grey, gaussian_blur=0
    )
    files = [str(data.absolute() / "train" / source.name(image)) for image in range(len(source))]
    backbone = training.lightly(RECIPE, files, config.batch_size, seen.append, same_view, seconds)
    target = knn(ImageEncoder(backbone, Architecture(config.backbone), replace(IMAGENET, size=32, centre_share=1)))
    results = {"lightly": {"seconds": seconds, "epochs": sum(seen) / len(source), "knn": target}}
    for attempt in count(1):
        steps = round(len(seen) * GROWTH**attempt)
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as run:
            api.train(RECIPE, data / "train", run, steps=steps, ramp=RAMP, monitor={"evaluations": 0})
            ours = {"seconds": time.perf_counter() - started, "epochs": steps * config.batch_size / len(source)}
            ours["knn"] = knn(load_image_encoder(run))
        results[f"viewmill, try {attempt}"] = ours
        if ours["knn"] >= target or ours["seconds"] > seconds:
            break
    ratios = {"time to accuracy": seconds / ours["seconds"]} if ours["knn"] >= target else {}
    harness.report_scores(results | {"ratios": ratios}, options.json)


if __name__ == "__main__":
    main()
