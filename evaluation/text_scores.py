"""Scores of a text encoder: agreement with people on how alike two sentences are, and a classification probe."""

import re
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr

from ..common.errors import UserError
from ..models.encoders.text import TextEncoder
from ..pipelines.randomness import held_out_mask
from ..pipelines.text.files import TextFile
from .features import HELD_OUT_SHARE, Labelled
from .linear import linear_probe


class Pairs(NamedTuple):
    first: list[str]
    second: list[str]
    scores: list[float]

    @classmethod
    def read(cls, file: TextFile) -> "Pairs":
        pairs = cls(*file.scored_pairs())
        if len(set(pairs.scores)) < 2:
            raise UserError(f"All pairs in {file.path} have the same score, so they cannot be ranked.")
        return pairs

    def spearman(self, similarities: Any) -> float:
        return 100 * float(np.nan_to_num(spearmanr(similarities, self.scores).statistic))

    def score(self, encoder: TextEncoder, device: torch.device) -> float:
        first, second = encoder.encode(self.first + self.second, device).chunk(2)
        return self.spearman(F.cosine_similarity(first, second).cpu().numpy())

    def word_overlap(self) -> float:
        """The score of the cosine between two sentences' sets of words, which any encoder should beat."""
        words = ([set(re.findall(r"[^\W_]+", each.lower())) for each in side] for side in (self.first, self.second))
        return self.spearman([len(a & b) / max(len(a) * len(b), 1) ** 0.5 for a, b in zip(*words, strict=True)])


def probe(encoder: TextEncoder, train: TextFile, val: TextFile | None, device: torch.device) -> dict[str, Any]:
    """The linear probe on frozen features. Without `val`, a fixed fifth of the sentences stands in."""
    (sentences, labels), (more, more_labels) = train.labelled(), val.labelled() if val else ([], [])
    classes = {name: number for number, name in enumerate(sorted({label.casefold() for label in labels}))}
    if unknown := sorted({label for label in more_labels if label.casefold() not in classes}):
        raise UserError(f"The validation set has classes that {train.path} lacks: {', '.join(unknown[:5])}.")
    if len(classes) < 2 or len(labels) < 10:
        raise UserError(
            f"A probe needs ten sentences and two classes; {train.path} has {len(labels)} and {len(classes)}."
        )
    numbers = torch.tensor([classes[label.casefold()] for label in labels + more_labels], device=device)
    data = Labelled(encoder.encode(sentences + more, device), numbers)
    scored = np.arange(len(numbers)) >= len(labels) if val else held_out_mask(len(labels), HELD_OUT_SHARE)
    return linear_probe(data.rows(torch.from_numpy(~scored)), data.rows(torch.from_numpy(scored)))
