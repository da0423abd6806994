"""Scoring an image encoder during its run."""

from typing import Any

import torch

from ...evaluation.features import LabelledPair
from ...evaluation.knn import knn_accuracy
from ...models.encoders.images import ImageEncoder
from ...pipelines.images.sources import Source
from ..monitors import are_classes

PROJECTED = 1000  # points in TensorBoard's projector


def scored_on(train: Source, val: Source | None) -> LabelledPair | None:
    """Beside unlabelled training data, a validation set is scored within itself."""
    for source in filter(None, (train, val)):
        source.require_random_access()
    if val is None:
        return LabelledPair(train, None) if are_classes(len(train.classes), len(train)) else None
    return LabelledPair(train, val) if len(train.classes) > 1 else LabelledPair(val, None)


class ImageScorer:
    def __init__(self, train: Source, val: Source | None) -> None:
        self._pair = scored_on(train, val)

    def evaluate(self, encoder: ImageEncoder, device: torch.device, samples: int, board: Any) -> dict[str, float]:
        if self._pair is None:
            return {}
        train, val = self._pair.embed(encoder, device, samples)
        if not len(train.labels) or not len(val.labels):
            return {}
        if board is not None:
            shown = torch.linspace(0, len(val.labels) - 1, min(PROJECTED, len(val.labels))).long()
            names = [" ".join(self._pair.classes[label].split()) for label in val.labels[shown].tolist()]
            board.add_embedding(val.features[shown].cpu(), names, tag="features")
        return {"knn_top1": knn_accuracy(train, val, temperature=encoder.knn_temperature)}
