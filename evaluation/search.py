"""Searching a set by cosine: for the images nearest to one, and for each image's neighbours."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..methods.ops import kmeans
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources import Source
from ..pipelines.randomness import sample_ids
from .features import embed, feature_function, map_all
from .knn import nearest

CELL_ROWS = 1000  # on average
SEARCHED_CELLS = 8
SAMPLE_PER_CELL = 40  # rows from which the cells are found
CELL_ITERATIONS = 5


class Match(NamedTuple):
    name: str
    similarity: float


def most_similar(encoder: ImageEncoder, source: Source, query: Source, k: int, device: torch.device) -> list[Match]:
    """The images of `source` nearest to the one image of `query`, best first. One number is kept for each image."""
    encoder.preprocessing = encoder.preprocessing.for_data(source)
    _, wanted = embed(encoder, query, device)
    features = feature_function(encoder)
    ids, cosines = map_all(encoder, source, device, lambda views: F.cosine_similarity(features(views), wanted)[:, None])
    best, rows = cosines[:, 0].topk(min(k, len(ids)))
    names = map(source.name, ids[rows.cpu().numpy()].tolist())
    return [Match(name, round(cosine, 4)) for name, cosine in zip(names, best.tolist(), strict=True)]


def neighbour_pairs(points: Tensor, k: int) -> Tensor:
    """(pairs, 2): each row with the k others nearest to it. The lower row of a pair comes first."""
    is_small = len(points) <= 2 * SEARCHED_CELLS * CELL_ROWS
    neighbours = nearest(points, points, k + 1)[1] if is_small else _nearest_in_cells(points, k + 1)
    rows = torch.arange(len(points), device=points.device)[:, None].expand_as(neighbours)
    pairs = torch.stack([rows.minimum(neighbours), rows.maximum(neighbours)], 2)
    return pairs[rows != neighbours].cpu()


def _nearest_in_cells(points: Tensor, k: int) -> Tensor:
    """Approximate: k-means divides the rows into cells, and each row searches only the few nearest to it."""
    cells = len(points) // CELL_ROWS
    sample = F.normalize(points[sample_ids(len(points), cells * SAMPLE_PER_CELL)])
    clusters = kmeans(sample, cells, CELL_ITERATIONS, torch.Generator().manual_seed(0), spherical=True)
    _, searched = nearest(clusters.centres, points, SEARCHED_CELLS)
    cosines = points.new_full((len(points), k), -torch.inf)
    neighbours = torch.arange(len(points), device=points.device)[:, None].repeat(1, k)
    for cell in searched[:, 0].unique():
        members = (searched[:, 0] == cell).nonzero()[:, 0]
        queries = (searched == cell).nonzero()[:, 0]
        found_cosines, found = nearest(points[members], points[queries], k)
        cosines[queries], places = torch.cat([cosines[queries], found_cosines], 1).topk(k)
        neighbours[queries] = torch.cat([neighbours[queries], members[found]], 1).gather(1, places)
    return neighbours
