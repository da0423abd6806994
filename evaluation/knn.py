"""Weighted k-nearest-neighbour classification by cosine, in bounded memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.devices import products
from ..methods.ops.tiled import row_tiles
from .features import Labelled

QUERY_ROWS = 256
BANK_ROWS = 65536  # searched at once
GROUP = 16


def _largest(similarities: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Exact top-k of each column, as rows. The k largest lie in the k groups with the largest maxima."""
    height, width = similarities.shape
    groups, device = height // GROUP, similarities.device
    if groups < 2 * k:
        return similarities.T.topk(min(k, height), sorted=False)
    maxima = similarities[: groups * GROUP].unflatten(0, (groups, GROUP)).amax(1)
    best = maxima.T.contiguous().topk(k, sorted=False).indices
    members = (GROUP * best[..., None] + torch.arange(GROUP, device=device)).flatten(1)
    candidates = torch.cat([members, torch.arange(groups * GROUP, height, device=device).expand(width, -1)], 1)
    values, places = similarities.T.gather(1, candidates).topk(k, sorted=False)
    return values, candidates.gather(1, places)


@torch.no_grad()
def nearest(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The cosines and bank rows of each query's k nearest, best first."""
    bank, k = F.normalize(bank), min(k, len(bank))
    scratch = bank.new_empty(min(QUERY_ROWS, len(queries)) * min(BANK_ROWS, len(bank)))
    results = []
    for block in queries.split(QUERY_ROWS):
        block, found = F.normalize(block), []
        for start in range(0, len(bank), BANK_ROWS):
            part = bank[start : start + BANK_ROWS]
            similarities = scratch[: len(part) * len(block)].view(len(part), -1)
            for tile in row_tiles(similarities):
                similarities[tile] = products(part[tile], block)
            values, rows = _largest(similarities, k)
            found.append((values, rows + start))
        values, rows = (torch.cat(each, 1) for each in zip(*found, strict=True))
        values, places = values.topk(k)
        results.append((values, rows.gather(1, places)))
    values, rows = (torch.cat(each) for each in zip(*results, strict=True))
    return values, rows


def knn_predict(bank: Labelled, queries: Tensor, k: int = 200, temperature: float = 0.07) -> Tensor:
    """Each neighbour votes for its class with weight exp(cosine / temperature). Ties go to the lowest class."""
    cosines, rows = nearest(bank.features, queries, k)
    weights, classes = ((cosines - cosines[:, :1]) / temperature).exp(), int(bank.labels.max()) + 1
    blocks = zip(bank.labels[rows].split(QUERY_ROWS), weights.split(QUERY_ROWS), strict=True)
    return torch.cat(
        [votes.new_zeros(len(votes), classes).scatter_add_(1, labels, votes).argmax(1) for labels, votes in blocks]
    )


def knn_accuracy(train: Labelled, val: Labelled, k: int = 200, temperature: float = 0.07) -> float:
    """Top-1, in percent."""
    return 100 * (knn_predict(train, val.features, k, temperature) == val.labels).double().mean().item()
