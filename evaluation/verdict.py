"""Whether trained weights are better than others, judged on the same images."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from scipy.special import ndtri
from torch import Tensor

from .features import Labelled
from .intervals import UPPER_QUANTILE
from .knn import knn_predict, nearest, suitable_k

Outcome = Literal["better", "level", "worse"]
RELATIONS = {"better": "better than", "level": "level with", "worse": "worse than"}
FEWEST_REPORTED = 50  # a smaller validation set is filled up from the bank
MOST_FOR_CHOICE = 5000


class Comparison(BaseModel):
    """Two accuracies in percent, and their difference with its paired 95% interval."""

    name: str  # of the reference
    outcome: Outcome
    score: float
    reference: float
    difference: float
    low: float
    high: float
    samples: int

    def describe(self, role: str) -> str:
        return (
            f"{RELATIONS[self.outcome]} {role} ({self.name}): kNN {self.score:.1f} against {self.reference:.1f}, "
            f"a difference of {self.difference:+.1f} (95% interval {self.low:+.1f} to {self.high:+.1f}, "
            f"n = {self.samples:,})"
        )


class Verdict(BaseModel):
    summary: str
    kept: Literal["trained", "start"] = "trained"
    start: Comparison | None = None
    teacher: Comparison | None = None


def compare(name: str, hits: Tensor, reference_hits: Tensor) -> Comparison:
    """From which of the same images each side gets right.

    The interval is Bonett and Price's for paired proportions, which holds for small samples too.
    """
    samples = len(hits)
    gained = int((hits & ~reference_hits).sum())
    lost = int((~hits & reference_hits).sum())
    gain_share = (gained + 1) / (samples + 2)
    loss_share = (lost + 1) / (samples + 2)
    centre = gain_share - loss_share
    margin = float(ndtri(UPPER_QUANTILE)) * math.sqrt((gain_share + loss_share - centre**2) / (samples + 2))
    outcome: Outcome = "level"
    if abs(centre) > margin:
        outcome = "better" if centre > 0 else "worse"
    return Comparison(
        name=name,
        outcome=outcome,
        score=100 * int(hits.sum()) / samples,
        reference=100 * int(reference_hits.sum()) / samples,
        difference=100 * (gained - lost) / samples,
        low=100 * max(centre - margin, -1),
        high=100 * min(centre + margin, 1),
        samples=samples,
    )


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
    weights = F.softmax(cosines.masked_fill(neighbours == rows[:, None], -math.inf) / temperature, 1)
    votes = weights.new_zeros(len(rows), int(bank.labels.max()) + 1).scatter_add_(1, bank.labels[neighbours], weights)
    return votes.argmax(1) == bank.labels[rows]
