"""A classifier's accuracies, in percent and with their intervals."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import intervals
from .features import Labelled
from .intervals import Estimate

SCORED_ROWS = 1024  # whose logits exist at once


def balanced_accuracy(hits: Tensor, labels: Tensor) -> Estimate:
    """The mean of the classes' accuracies. Its interval is Wilson's, for as many samples as would be as precise."""
    _, classes, sizes = np.unique(labels.cpu().numpy(), return_inverse=True, return_counts=True)
    recalls = np.bincount(classes, hits.cpu().numpy()) / sizes
    value = float(recalls.mean())
    effective_samples = len(sizes) / np.mean(1 / sizes)
    variance = np.mean(recalls * (1 - recalls) / sizes) / len(sizes)
    if variance > 0:  # the errors may lie in the smallest classes
        effective_samples = min(effective_samples, value * (1 - value) / variance)
    low, high = intervals.wilson_interval(value, float(effective_samples))
    return Estimate(value, low, high, len(labels))


def _accuracy(hits: Tensor) -> Estimate:
    return intervals.share(int(hits.sum()), len(hits))


def top1_scores(predicted: Tensor, labels: Tensor) -> dict[str, float]:
    hits = predicted == labels
    top1 = _accuracy(hits).percent()
    balanced = balanced_accuracy(hits, labels).percent()
    return top1.named("top1") | balanced.named("balanced_top1")


@torch.no_grad()
def classifier_scores(classifier: Callable[[Tensor], Tensor], data: Labelled) -> dict[str, float]:
    """`classifier` turns features into logits."""
    best_classes = []
    total_loss = 0.0
    for features, labels in zip(data.features.split(SCORED_ROWS), data.labels.split(SCORED_ROWS), strict=True):
        logits = classifier(features)
        best_classes.append(logits.topk(min(5, logits.shape[1])).indices)
        total_loss += F.cross_entropy(logits, labels, reduction="sum").item()
    best = torch.cat(best_classes)
    top5 = _accuracy((best == data.labels[:, None]).any(1)).percent()
    return top1_scores(best[:, 0], data.labels) | top5.named("top5") | {"loss": total_loss / len(data.labels)}
