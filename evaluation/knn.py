"""Weighted k-nearest-neighbour classification by cosine, in bounded memory."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.devices import products
from ..methods.ops.tiled import row_tiles
from .accuracy import top1_scores
from .features import Labelled

QUERY_ROWS = 256
BANK_ROWS = 65536  # searched at once
GROUP = 16
USUAL_K = 200
SMALL_K = 5


def _largest(similarities: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Exact top-k of each column, as rows. The k largest lie in the k groups with the largest maxima."""
    height, width = similarities.shape
    groups = height // GROUP
    if groups < 2 * k:
        return similarities.T.topk(min(k, height), sorted=False)
    grouped_rows = groups * GROUP
    maxima = similarities[:grouped_rows].unflatten(0, (groups, GROUP)).amax(1)
    best_groups = maxima.T.contiguous().topk(k, sorted=False).indices
    members = GROUP * best_groups[..., None] + torch.arange(GROUP, device=similarities.device)
    ungrouped = torch.arange(grouped_rows, height, device=similarities.device).expand(width, -1)
    candidates = torch.cat([members.flatten(1), ungrouped], 1)
    values, places = similarities.T.gather(1, candidates).topk(k, sorted=False)
    return values, candidates.gather(1, places)


def _nearest_to_block(bank: Tensor, queries: Tensor, k: int, scratch: Tensor) -> tuple[Tensor, Tensor]:
    cosines = []
    rows = []
    for start in range(0, len(bank), BANK_ROWS):
        part = bank[start : start + BANK_ROWS]
        similarities = scratch[: len(part) * len(queries)].view(len(part), -1)
        for tile in row_tiles(similarities):
            similarities[tile] = products(part[tile], queries)
        part_cosines, part_rows = _largest(similarities, k)
        cosines.append(part_cosines)
        rows.append(part_rows + start)
    best, places = torch.cat(cosines, 1).topk(k)
    return best, torch.cat(rows, 1).gather(1, places)


@torch.no_grad()
def nearest(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The cosines and bank rows of each query's k nearest, best first."""
    bank = F.normalize(bank)
    k = min(k, len(bank))
    scratch = bank.new_empty(min(QUERY_ROWS, len(queries)) * min(BANK_ROWS, len(bank)))
    blocks = [_nearest_to_block(bank, F.normalize(block), k, scratch) for block in queries.split(QUERY_ROWS)]
    cosines, rows = zip(*blocks, strict=True)
    return torch.cat(cosines), torch.cat(rows)


def suitable_k(labels: Tensor) -> int:
    """The papers' 200 for a large bank. Fewer for a small one, or where a rare class would always be outvoted."""
    smallest_class = int(labels.unique(return_counts=True)[1].min())
    return min(USUAL_K, math.isqrt(len(labels)), max(smallest_class // 2, SMALL_K))


def vote(bank: Labelled, cosines: Tensor, rows: Tensor, temperature: float) -> Tensor:
    """Each neighbour votes for its class with weight exp(cosine / temperature). Ties go to the lowest class."""
    weights = (cosines / temperature).softmax(1)
    classes = int(bank.labels.max()) + 1
    predicted = []
    for labels, votes in zip(bank.labels[rows].split(QUERY_ROWS), weights.split(QUERY_ROWS), strict=True):
        totals = votes.new_zeros(len(votes), classes).scatter_add_(1, labels, votes)
        predicted.append(totals.argmax(1))
    return torch.cat(predicted)


def knn_predict(bank: Labelled, queries: Tensor, k: int = USUAL_K, temperature: float = 0.07) -> Tensor:
    return vote(bank, *nearest(bank.features, queries, k), temperature)


def knn_scores(bank: Labelled, val: Labelled, k: int | None = None, temperature: float = 0.07) -> dict[str, float]:
    k = min(k or suitable_k(bank.labels), len(bank.labels))
    return top1_scores(knn_predict(bank, val.features, k, temperature), val.labels) | {"k": k}


def knn_accuracy(bank: Labelled, val: Labelled, k: int | None = None, temperature: float = 0.07) -> float:
    """Top-1 alone, in percent."""
    return knn_scores(bank, val, k, temperature)["top1"]
