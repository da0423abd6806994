"""`viewmill eval` on images: each protocol reads its data once, and then scores any number of encoders."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..common.errors import UserError
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources import open_source
from .clustering import agreement, best_clusters
from .dense import untrained_for
from .features import LabelledPair, untrained_baseline
from .finetune import finetune
from .knn import knn_accuracy
from .linear import augmented_probe, linear_probe


class Protocol(NamedTuple):
    score: Callable[[ImageEncoder], dict[str, Any]]
    baseline: Callable[[ImageEncoder], ImageEncoder]


def open_protocol(kind: str, data: Path, val: Path | None, device: torch.device, options: dict[str, Any]) -> Protocol:
    """`options` are the protocol's own arguments."""
    if kind == "segment":
        return _segmentation(data, val, device, options)
    if kind == "detect":
        return _detection(data, val, device, options)
    train = open_source(data)
    pair = LabelledPair(train, open_source(val) if val else train if kind == "cluster" else None)
    if val and kind != "cluster" and val.resolve() == data.resolve():
        raise UserError("--val is the same as --data, so each image would be scored against itself. Leave --val out.")
    score = CLASSIFICATION[kind]
    return Protocol(
        lambda encoder: score(encoder, pair, device, **options),
        lambda encoder: untrained_baseline(encoder, train, device),
    )


def _knn(
    encoder: ImageEncoder,
    pair: LabelledPair,
    device: torch.device,
    block: int | None = None,
    k: int = 200,
    temperature: float | None = None,
) -> dict[str, Any]:
    train, val = pair.embed(encoder, device, block=block)
    k, temperature = min(k, len(train.labels)), temperature or encoder.knn_temperature
    return {"top1": knn_accuracy(train, val, k, temperature), "k": k, "temperature": temperature}


def _linear(
    encoder: ImageEncoder,
    pair: LabelledPair,
    device: torch.device,
    block: int | None = None,
    augmented: bool = False,
    **options: Any,
) -> dict[str, Any]:
    if augmented:
        return augmented_probe(encoder, pair, device, block=block, **options)
    return linear_probe(*pair.embed(encoder, device, block=block), **options)


def _finetune(
    encoder: ImageEncoder,
    pair: LabelledPair,
    device: torch.device,
    percent: tuple[float, ...] = (1, 10),
    **options: Any,
) -> dict[str, Any]:
    return {f"{share:g}%": finetune(encoder, pair, share / 100, device, **options) for share in percent}


def _cluster(
    encoder: ImageEncoder, pair: LabelledPair, device: torch.device, block: int | None = None
) -> dict[str, Any]:
    val = pair.embed_val(encoder, device, block=block)
    return agreement(best_clusters(val.features, len(val.labels.unique())), val.labels)


CLASSIFICATION: dict[str, Callable[..., dict[str, Any]]] = {
    "knn": _knn,
    "linear": _linear,
    "finetune": _finetune,
    "cluster": _cluster,
}


def _segmentation(data: Path, val: Path | None, device: torch.device, options: dict[str, Any]) -> Protocol:
    from .segment import find_pairs, segment

    if val is None and not ((data / "train").is_dir() and (data / "test").is_dir()):
        raise UserError(f"Give --val, or a --data folder that holds train and test: {data} does not.")
    train, test = (find_pairs(folder) for folder in ((data, val) if val else (data / "train", data / "test")))
    return Protocol(
        lambda encoder: segment(encoder, train, test, device, **options),
        lambda encoder: untrained_for(encoder, [image for image, _ in train], device),
    )


def _detection(data: Path, val: Path | None, device: torch.device, options: dict[str, Any]) -> Protocol:
    from .annotations import read_annotations
    from .detect import detect

    train, test = (read_annotations(data, ("train", "trainval")), read_annotations(val or data, ("test", "val")))
    if not {each.path.resolve() for each in train}.isdisjoint(each.path.resolve() for each in test):
        raise UserError("The training and validation pictures overlap. Give other pictures as --val.")
    return Protocol(
        lambda encoder: detect(encoder, train, test, device, **options),
        lambda encoder: untrained_for(encoder, [each.path for each in train], device),
    )
