"""Which labelled images an encoder's kNN gets right, for a verdict."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .features import Labelled
from .knn import knn_predict, nearest, suitable_k, vote

FEWEST_REPORTED = 50  # a smaller validation set is filled up from the bank
MOST_FOR_CHOICE = 5000


class Hits(NamedTuple):
    """Which images kNN gets right, in two groups that share no image."""

    for_choice: Tensor
    for_report: Tensor


def knn_hits(bank: Labelled, val: Labelled, temperature: float) -> Hits:
    """The validation images are reported on. The bank's, each classified by the others, serve to choose weights."""
    k = suitable_k(bank.labels)
    val_hits = knn_predict(bank, val.features, k, temperature) == val.labels
    shuffled = torch.randperm(len(bank.labels), generator=torch.Generator().manual_seed(0))
    bank_hits = _leave_one_out(bank, shuffled[:MOST_FOR_CHOICE].to(bank.labels.device), k, temperature)
    borrowed = min(max(FEWEST_REPORTED - len(val_hits), 0), len(bank_hits) // 2)
    return Hits(bank_hits[borrowed:].cpu(), torch.cat([val_hits, bank_hits[:borrowed]]).cpu())


def _leave_one_out(bank: Labelled, rows: Tensor, k: int, temperature: float) -> Tensor:
    cosines, neighbours = nearest(bank.features, bank.features[rows], k + 1)
    cosines.masked_fill_(neighbours == rows[:, None], -math.inf)
    return vote(bank, cosines, neighbours, temperature) == bank.labels[rows]
