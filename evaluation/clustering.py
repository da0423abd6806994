"""Scores of a clustering against labels, and clusters by file name."""

import csv
from collections.abc import Container
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..common.files import replacing
from ..methods.ops import contingency, kmeans, normalised_mutual_information, unit
from ..pipelines.images.sources import Source
from ..pipelines.tables import FORMULA_STARTS

STARTS = 10
ITERATIONS = 30


def agreement(clusters: Tensor, labels: Tensor, matched: bool = True) -> dict[str, float]:
    """NMI and ARI, and with `matched` ACC, which pairs clusters with classes one to one. All are in percent."""
    rows, columns, counts = contingency(clusters.cpu(), labels.cpu())
    together, in_clusters, in_classes = (
        (sizes * (sizes - 1) / 2).sum().item() for sizes in (counts, rows.bincount(counts), columns.bincount(counts))
    )
    expected = in_clusters * in_classes / max(len(labels) * (len(labels) - 1) / 2, 1)
    most = (in_clusters + in_classes) / 2
    scores = {
        "nmi": 100 * normalised_mutual_information(clusters.cpu(), labels.cpu()),
        "ari": 100 * ((together - expected) / (most - expected) if most != expected else 1.0),
    }
    if not matched:
        return scores
    from scipy.optimize import linear_sum_assignment

    table = np.zeros((int(rows.max()) + 1, int(columns.max()) + 1))
    table[rows.numpy(), columns.numpy()] = counts.numpy()
    return {"acc": float(100 * table[linear_sum_assignment(table, maximize=True)].sum() / len(labels)), **scores}


def best_clusters(features: Tensor, count: int) -> Tensor:
    """k-means on unit features: the best of several starts, by inertia."""
    points, generator = unit(features), torch.Generator().manual_seed(0)
    tries = (kmeans(points, count, ITERATIONS, generator) for _ in range(STARTS))
    return min(tries, key=lambda clusters: clusters.inertia.item()).labels


def write_clusters(path: Path, source: Source, clusters: Tensor, bad: Container[int] = ()) -> None:
    """A row for each image that has a cluster. `./` keeps a spreadsheet from taking a name for a formula."""
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        writer.writerow(["name", "cluster"])
        for image, cluster in enumerate(clusters.tolist()):
            if cluster >= 0 and image not in bad:
                name = source.name(image)
                writer.writerow([f"./{name}" if name.startswith(FORMULA_STARTS) else name, cluster])
