"""Scores of a clustering against labels, and clusters by file name."""

from collections.abc import Container
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from torch import Tensor

from ..methods.ops import contingency, kmeans, normalised_mutual_information, unit
from ..pipelines.images.sources import Source
from ..pipelines.tables import FORMULA_STARTS, write_table
from . import intervals

MOST_STARTS = 10
CLUSTERS_OF_ALL_STARTS = 1000  # with many clusters, one start's luck averages out
ITERATIONS = 30
RESAMPLES = 200


def _pairs_within(sizes: Tensor) -> float:
    return (sizes * (sizes - 1) / 2).sum().item()


def adjusted_rand_index(clusters: Tensor, labels: Tensor) -> float:
    rows, columns, counts = contingency(clusters, labels)
    in_clusters = _pairs_within(rows.bincount(counts))
    in_classes = _pairs_within(columns.bincount(counts))
    all_pairs = max(len(labels) * (len(labels) - 1) / 2, 1)
    expected = in_clusters * in_classes / all_pairs
    most = (in_clusters + in_classes) / 2
    if most == expected:
        return 1.0
    return (_pairs_within(counts) - expected) / (most - expected)


def matched_samples(clusters: Tensor, labels: Tensor) -> int:
    """How many samples are right under the best one-to-one pairing of clusters with classes.

    The table of the two stays sparse: for 20,000 classes, a dense one would take gigabytes.
    """
    rows, columns, counts = (each.numpy() for each in contingency(clusters, labels))
    # The solver matches every row, so each cluster gets a column of its own that stands for "no class".
    # It takes a weight of 0 for a missing edge, so all weights are raised by 1.
    table = sparse.csr_array((counts + 1, (rows.astype(np.int32), columns.astype(np.int32))))
    table = sparse.hstack([table, sparse.eye_array(table.shape[0])], format="csr")
    chosen = min_weight_full_bipartite_matching(table, maximize=True)
    return int(table[chosen].sum()) - table.shape[0]


def agreement(clusters: Tensor, labels: Tensor, matched: bool = True) -> dict[str, float]:
    """NMI and ARI, and with `matched` ACC, which pairs clusters with classes one to one. All are in percent."""
    clusters = clusters.cpu()
    labels = labels.cpu()
    scores = {"acc": 100 * matched_samples(clusters, labels) / len(labels)} if matched else {}
    scores["nmi"] = 100 * normalised_mutual_information(clusters, labels)
    scores["ari"] = 100 * adjusted_rand_index(clusters, labels)
    return scores


def cluster_scores(clusters: Tensor, labels: Tensor) -> dict[str, float]:
    """ACC, NMI and ARI, with their intervals."""
    clusters = clusters.cpu()
    labels = labels.cpu()
    accuracy = intervals.share(matched_samples(clusters, labels), len(labels)).percent()
    others = intervals.bootstrap_several(
        lambda rows: agreement(clusters[rows], labels[rows], matched=False), len(labels), RESAMPLES
    )
    return intervals.entries({"acc": accuracy, **others})


def best_clusters(features: Tensor, count: int) -> Tensor:
    """k-means on unit features: the best of several starts, by inertia."""
    points = unit(features)
    generator = torch.Generator().manual_seed(0)
    starts = min(max(CLUSTERS_OF_ALL_STARTS // count, 1), MOST_STARTS)
    tries = (kmeans(points, count, ITERATIONS, generator) for _ in range(starts))
    return min(tries, key=lambda clusters: clusters.inertia.item()).labels


def write_clusters(path: Path, source: Source, clusters: Tensor, bad: Container[int] = ()) -> None:
    """A row for each image that has a cluster. `./` keeps a spreadsheet from taking a name for a formula."""

    def row(image: int, cluster: int) -> tuple[str, int]:
        name = source.name(image)
        return f"./{name}" if name.startswith(FORMULA_STARTS) else name, cluster

    assigned = enumerate(clusters.tolist())
    rows = (row(image, cluster) for image, cluster in assigned if cluster >= 0 and image not in bad)
    write_table(path, ("name", "cluster"), rows)
