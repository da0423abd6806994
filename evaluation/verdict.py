"""Whether trained weights are better than others, judged on the same images."""

import math
from typing import Literal

from pydantic import BaseModel
from scipy.special import ndtri
from torch import Tensor

from .intervals import UPPER_QUANTILE

Outcome = Literal["better", "level", "worse"]
RELATIONS = {"better": "better than", "level": "level with", "worse": "worse than"}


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
