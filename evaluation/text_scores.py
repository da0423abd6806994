"""Scores of a text encoder: agreement with people on how alike two sentences are, and a classification probe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from scipy.special import ndtri
from scipy.stats import spearmanr

from ..common.errors import UserError
from ..models.encoders.text import TextEncoder
from ..pipelines.randomness import held_out_mask
from ..pipelines.tables.account import Account
from ..pipelines.text.files import TextFile
from . import intervals
from .features import HELD_OUT_SHARE, Labelled
from .linear import linear_probe

FEWEST_SENTENCES = 10


def _open(paths: Sequence[Path], columns: Sequence[str], texts: int) -> list[TextFile]:
    """`columns` names the columns of text, and then perhaps that of the labels or scores."""
    if len(columns) not in (0, texts, texts + 1):
        raise UserError(
            f"--columns takes {texts} column(s) of text here, and then perhaps that of the labels or scores."
        )
    target = columns[texts] if len(columns) > texts else None
    return [TextFile(path, columns[:texts], target) for path in paths]


@dataclass(frozen=True)
class ScoredPairs:
    first: list[str]
    second: list[str]
    scores: list[float]
    account: str

    @classmethod
    def read(cls, paths: Sequence[Path], columns: Sequence[str] = ()) -> Self:
        files = _open(paths, columns, texts=2)
        rows = [row for file in files for row in zip(*file.scored_pairs(), strict=True)]
        first, second, scores = map(list, zip(*rows, strict=True))
        if len(set(scores)) < 2:
            raise UserError(f"All pairs in {paths[0]} have the same score, so they cannot be ranked.")
        return cls(first, second, scores, Account.joined([file.table.account for file in files]).describe("pairs"))

    def spearman(self, similarities: ArrayLike) -> intervals.Estimate:
        """In percent. The interval is Fisher's, with Bonett and Wright's (2000) variance for ranks."""
        value = float(np.nan_to_num(spearmanr(similarities, self.scores).statistic))
        pairs = len(self.scores)
        if pairs <= 3:
            return intervals.Estimate(value, -1.0, 1.0, pairs).percent()
        margin = np.tanh(ndtri(intervals.UPPER_QUANTILE) * np.sqrt((1 + value**2 / 2) / (pairs - 3)))
        # tanh(artanh(value) ± z), in a form that holds at ±1 too
        low, high = (float((value + step) / (1 + value * step)) for step in (-margin, margin))
        return intervals.Estimate(value, low, high, pairs).percent()

    def score(self, encoder: TextEncoder, device: torch.device) -> intervals.Estimate:
        first, second = encoder.encode(self.first + self.second, device).chunk(2)
        return self.spearman(F.cosine_similarity(first, second).cpu().numpy())

    def word_overlap(self) -> intervals.Estimate:
        """The score of the cosine between two sentences' sets of words, which any encoder should beat."""
        pairs = zip(map(_words, self.first), map(_words, self.second), strict=True)
        return self.spearman([len(ours & theirs) / max(len(ours) * len(theirs), 1) ** 0.5 for ours, theirs in pairs])


def _words(sentence: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", sentence.lower()))


class LabelledSentences:
    """The two sides of a probe. Without `val`, a fixed fifth of the sentences is scored.

    A sentence that is scored is never fitted, whatever its letter case and spacing.
    """

    def __init__(self, train: Sequence[Path], val: Path | None = None, columns: Sequence[str] = ()) -> None:
        files = _open([*train, val] if val else train, columns, texts=1)
        rows = [row for file in files for row in zip(*file.labelled(), strict=True)]
        account = Account.joined([file.table.account for file in files])
        is_scored = account.files == len(train) if val else held_out_mask(len(rows), HELD_OUT_SHARE)
        keys = [" ".join(sentence.casefold().split()) for sentence, _ in rows]
        scored_keys = set(compress(keys, is_scored))
        is_shared = np.array([key in scored_keys for key in keys]) & ~is_scored
        self.shared = int(is_shared.sum())
        self.account = account.without(is_shared, "the sentence is among those that are scored").describe("sentences")

        rows = list(compress(rows, ~is_shared))
        self._is_scored = is_scored[~is_shared]
        self._sentences = [sentence for sentence, _ in rows]
        labels = np.array([label.casefold() for _, label in rows])
        self._check(labels, train[0], has_val=val is not None)
        self._labels = np.unique(labels, return_inverse=True)[1]

    def _check(self, labels: np.ndarray, path: Path, has_val: bool) -> None:
        fitted = labels[~self._is_scored].tolist()
        scored = labels[self._is_scored].tolist()
        if len(set(fitted)) < 2 or len(labels) < FEWEST_SENTENCES:
            shared = f", once the {self.shared:,} that are also scored are left out" if self.shared else ""
            raise UserError(
                f"A probe needs ten sentences and two classes; {path} has {len(fitted)} and {len(set(fitted))} "
                f"to fit{shared}."
            )
        unknown = sorted(set(scored) - set(fitted))
        if has_val and unknown:
            raise UserError(f"The validation set has classes that {path} lacks: {', '.join(unknown[:5])}.")
        if len(set(scored)) < 2:
            raise UserError(f"The sentences to score are all of the class {scored[0]!r}, and one class gives no score.")

    def probe(self, encoder: TextEncoder, device: torch.device) -> dict[str, Any]:
        """The linear probe on frozen features."""
        data = Labelled(encoder.encode(self._sentences, device), torch.from_numpy(self._labels).to(device))
        is_scored = torch.from_numpy(self._is_scored)
        return linear_probe(data.rows(~is_scored), data.rows(is_scored))
