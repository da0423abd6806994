"""Work on features: kNN, embedding a folder, k-means, SeLa's assignment, and the cost of LEWEL's step."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

import harness
import peers
from harness import CORES, OURS, Figures
from viewmill.engine.configure import load_config
from viewmill.engine.launch import DTYPES, choose_precision
from viewmill.engine.process import tune_process
from viewmill.engine.step import Stepper
from viewmill.evaluation.features import Labelled, embed
from viewmill.evaluation.knn import knn_predict
from viewmill.methods import Setup, ops
from viewmill.models.encoders.images import IMAGENET, ImageEncoder
from viewmill.pipelines.batch import Batch
from viewmill.pipelines.images.preprocessing import Preprocessing
from viewmill.pipelines.images.sources import open_source

Result = tuple[Figures, dict[str, Any]]


def blobs(count: int, width: int, centres: int) -> Tensor:
    return torch.randn(centres, width)[torch.randint(centres, (count,))] + torch.randn(count, width)


def knn(shrink: int, _: Path | None) -> Result:
    """lightly's function gets the block size at which it is fastest here; all queries at once would take 2 GB."""
    from lightly.utils.benchmarking import knn_predict as peer

    device = harness.device()
    bank, queries = F.normalize(blobs(60_000 // shrink, 512, 100)).to(device).split(50_000 // shrink)
    labels = torch.randint(100, (len(bank),), device=device)
    columns = bank.T.contiguous()
    calls = {
        OURS: lambda: knn_predict(Labelled(bank, labels), queries, 200, 0.1),
        "lightly": lambda: torch.cat(
            [peer(block, columns, labels, 100, 200, 0.1)[:, 0] for block in queries.split(128)]
        ),
    }
    return harness.compare(calls, 3, warm=False), {}


def embedding(shrink: int, data: Path | None) -> Result:
    from torchvision import transforms

    data = data or harness.shared_images("cifar10") / ("train" if shrink == 1 else "test")
    device = harness.device()
    encoder = ImageEncoder.untrained("small", Preprocessing(IMAGENET.format, IMAGENET.statistics, 32, 1.0))
    source = open_source(data)
    steps = [
        transforms.Resize(32),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
        transforms.Normalize(peers.MEAN, peers.STD),
    ]
    files = [str(data / source.name(image)) for image in range(len(source))]
    transform = transforms.Compose(steps)
    loader = DataLoader(
        peers.Samples(files, lambda file: transform(peers.open_rgb(file))),
        256,
        num_workers=CORES,
        persistent_workers=True,
    )
    network = encoder.backbone.to(device).eval()

    @torch.inference_mode()
    def plain() -> Tensor:
        return torch.cat([network(images.to(device, memory_format=torch.channels_last)) for images in loader])

    return harness.compare(
        {OURS: lambda: embed(encoder, source, device), "DataLoader loop": plain}, 3, len(source), warm=False
    ), {}


def kmeans(shrink: int, _: Path | None) -> Result:
    """Ten iterations each, from random points."""
    import faiss
    from sklearn.cluster import KMeans

    points = blobs(200_000 // shrink, 256, 5000)
    count = 1000
    inertia = {}
    on_device = points.to(harness.device())

    def with_faiss() -> float:
        fitted = faiss.Kmeans(256, count, niter=10, max_points_per_centroid=len(points), min_points_per_centroid=1)
        fitted.train(points.numpy())
        return fitted.assign(points.numpy())[0].sum(dtype=float)

    fits = {
        OURS: lambda: ops.kmeans(on_device, count, 10).inertia.item(),
        "faiss": with_faiss,
        "scikit-learn": lambda: KMeans(count, init="random", n_init=1, max_iter=10, tol=0).fit(points.numpy()).inertia_,
    }
    calls = {name: partial(lambda name: inertia.update({name: float(fits[name]())}), name) for name in fits}
    return harness.compare(calls, 2, warm=False), {"inertia": inertia}


def plain_sela(logits: Tensor) -> Tensor:
    count, classes = logits.shape
    matrix = logits.softmax(1, dtype=torch.float64).pow_(25)
    rows = matrix.new_full((count,), 1 / count)
    for iteration in range(1000):
        columns = 1 / (classes * (rows @ matrix))
        earlier = rows
        rows = 1 / (count * (matrix @ columns))
        if iteration % 10 == 0 and (earlier / rows - 1).abs().sum() <= 0.1:
            break
    return matrix.mul_(columns).argmax(1)


def sela(shrink: int, _: Path | None) -> Result:
    logits = (blobs(200_000 // shrink, 64, 5000) @ (0.02 * torch.randn(64, 3000))).to(harness.device())
    labels = {}
    calls = {
        OURS: lambda: labels.update(ours=ops.balanced_labels(logits).labels),
        "plain float64": lambda: labels.update(plain=plain_sela(logits)),
    }
    return harness.compare(calls, 2, warm=False), {
        "equal_labels": (labels["ours"] == labels["plain"]).double().mean().item()
    }


def lewel(shrink: int, _: Path | None) -> Result:
    """A whole ResNet-50 step on ready-made views of 224 px."""
    tune_process()
    device = harness.device()
    dtype = DTYPES[choose_precision("auto")]
    on_cpu = 16 if shrink == 1 else 4
    images = 128 if device.type == "cuda" else on_cpu
    views = torch.randn(2 * images, 3, 224, 224, device=device).to(dtype, memory_format=torch.channels_last)

    def step_of(recipe: str) -> Any:
        config, method = load_config(recipe, {"compile": False})
        backbone = ImageEncoder.untrained("resnet50", IMAGENET).check_sizes().backbone
        stepper = Stepper(method(config.method, backbone, Setup(10**6, images, 1000)), config, device)
        return partial(
            torch.autocast(device.type, dtype, dtype != torch.float32, False)(stepper),
            Batch(torch.arange(images), (views,)),
            0,
        )

    return harness.compare(
        {OURS: step_of("lewel-b-imagenet"), "BYOL's step": step_of("byol-imagenet")}, 7 if shrink == 1 else 3
    ), {}


CASES = {"knn": knn, "embedding": embedding, "kmeans": kmeans, "sela": sela, "lewel": lewel}


def main() -> None:
    options = harness.parser(__doc__, CASES, "cifar10/train").parse_args()
    results = {}
    more = {}
    for case in options.cases or CASES:
        torch.manual_seed(0)
        results[case], notes = CASES[case](10 if options.quick else 1, options.data)
        more |= notes
    harness.report(results, options.json, **more)


if __name__ == "__main__":
    main()
