"""Choosing a subset in which rare kinds of image weigh more, from features alone.

k-means alone cannot do it: it splits a large class into many clusters, and hides a small one inside them. So the
clusters get equal shares, and each spends its share on the images from small, close-knit groups first. Those stand out
in the leading eigenvectors of the graph of nearest neighbours, as in spectral clustering.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from ..common.progress import Progress
from ..methods.ops import kmeans, unit
from ..pipelines.randomness import sample_ids
from .knn import nearest

GRAPH_IMAGES = 20_000  # at most; any others take after their nearest neighbour among these
SEARCHED_ROWS = 16_384  # at once
NEIGHBOURS = 4
IMAGES_PER_MODE = 65  # for each eigenvector that is used
FEWEST_MODES = 8
ORTHOGONALISATIONS = 8
STEPS_BETWEEN = 24
DENOISING_STEPS = 8  # over the graph, for the features that are clustered
SHARPNESS = 3  # an image's weight is its leverage to this power
CLUSTER_COUNTS = (1, 1, 6, 8, 12, 16) * 2  # the number of classes is unknown, so several clusterings are averaged
CLUSTER_ITERATIONS = 10
Numbers = NDArray[np.float64]


class Graph(NamedTuple):
    """A sample of the images, linked to their nearest neighbours."""

    rows: list[int]
    links: sparse.csr_array  # symmetric, (sampled, sampled)
    anchors: NDArray[np.int64]  # for every image, the nearest one in the sample


def balanced_rows(features: Tensor, count: int, seed: int = 0) -> NDArray[np.int64]:
    """`count` of the rows, rising."""
    if count >= len(features):
        return np.arange(len(features))
    generator = np.random.default_rng(seed)
    graph = _neighbour_graph(features)
    weights = _leverages(graph.links, generator)[graph.anchors] ** SHARPNESS
    sampled = unit(features[graph.rows]).cpu()
    denoised = _denoised(graph.links, (sampled - sampled.mean(0)).numpy())
    points = unit(torch.from_numpy(denoised))

    # Clusters are fitted to a subset that is partly balanced already, so that small classes have a say.
    share = count / len(features)
    subset = _draw(_chances(weights[graph.rows], share * len(points)), max(round(share * len(points)), 1), generator)
    host_generator = torch.Generator().manual_seed(seed)
    chances = np.zeros(len(features))
    for clusters in CLUSTER_COUNTS:
        fitted = kmeans(points[subset], min(clusters, len(subset)), CLUSTER_ITERATIONS, host_generator, spherical=True)
        labels = nearest(fitted.centres, points, 1)[1][:, 0].numpy()
        chances += _chances_by_cluster(weights, labels[graph.anchors], count)
    return _draw(chances / len(CLUSTER_COUNTS), count, generator)


def _neighbour_graph(features: Tensor) -> Graph:
    rows = sample_ids(len(features), GRAPH_IMAGES)
    sampled = features[rows]
    blocks = []
    with Progress("finding neighbours", len(features)) as progress:
        for block in features.split(SEARCHED_ROWS):
            blocks.append(nearest(sampled, block, NEIGHBOURS + 1)[1].cpu().numpy())
            progress.update(sum(map(len, blocks)))
    found = np.concatenate(blocks)
    neighbours = found[rows, 1:]  # the first is the image itself
    starts = np.arange(len(rows)).repeat(neighbours.shape[1])
    links = sparse.csr_array((np.ones(len(starts), np.float32), (starts, neighbours.ravel())), (len(rows), len(rows)))
    return Graph(rows, links + links.T, found[:, 0])


def _leverages(links: sparse.csr_array, generator: np.random.Generator) -> Numbers:
    """Each image's part in the graph's leading eigenvectors, over its degree: about 1 / the size of its group."""
    degrees = links.sum(1)
    scaling = sparse.diags_array(degrees**-0.5)
    adjacency = scaling @ links @ scaling
    modes = generator.standard_normal((len(degrees), max(len(degrees) // IMAGES_PER_MODE, FEWEST_MODES)), np.float32)
    for _ in range(ORTHOGONALISATIONS):  # subspace iteration, which unlike Lanczos's method finds every component
        for _ in range(STEPS_BETWEEN):
            modes = (modes + adjacency @ modes) / 2
        modes = torch.linalg.qr(torch.from_numpy(modes)).Q.numpy()
    return np.square(modes).sum(1, dtype=np.float64) / degrees


def _denoised(links: sparse.csr_array, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each step moves an image's features halfway to the mean of its neighbours'."""
    averaging = sparse.diags_array(1 / links.sum(1)) @ links
    for _ in range(DENOISING_STEPS):
        values = (values + averaging @ values) / 2
    return values


def _chances_by_cluster(weights: Numbers, labels: NDArray[np.int64], count: int) -> Numbers:
    """Clusters get equal shares of `count`. What a small one cannot use goes to the others."""
    clusters, sizes = np.unique(labels, return_counts=True)
    quotas = capped(np.ones(len(sizes)), sizes.astype(np.float64), count)
    chances = np.empty(len(weights))
    for cluster, quota in zip(clusters, quotas, strict=True):
        members = labels == cluster
        chances[members] = _chances(weights[members], quota)
    return chances


def _chances(weights: Numbers, total: float) -> Numbers:
    return capped(weights, np.ones(len(weights)), total)


def capped(weights: Numbers, limits: Numbers, total: float) -> Numbers:
    """min(scale × weights, limits), at the scale at which they sum to `total`."""
    order = np.argsort(limits / weights)  # in which they reach their limits
    used_by_earlier = limits[order].cumsum() - limits[order]
    remaining_weight = weights[order][::-1].cumsum()[::-1]
    scale = ((total - used_by_earlier) / remaining_weight).max()
    return np.minimum(scale * weights, limits)


def _draw(chances: Numbers, count: int, generator: np.random.Generator) -> NDArray[np.int64]:
    """Pareto sampling: exactly `count` rows, each with very nearly its chance, and always those whose chance is 1."""
    luck = 1 - generator.random(len(chances))
    keys = luck * (1 - chances) / np.maximum(chances * (1 - luck), np.finfo(np.float64).tiny)
    return np.sort(np.argsort(keys, kind="stable")[:count])
