"""The linear probe. Many learning rates train side by side, and a held-out part of the training set picks one."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.encoders.base import evaluating
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources import Subset
from ..pipelines.randomness import held_out_mask
from .accuracy import SCORED_ROWS, classifier_scores
from .features import Labelled, scoring_function
from .intervals import Result
from .pairs import LabelledPair
from .supervised import cropped_batches, fit, protocol_view, shuffled, zero_linear

RATES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
BATCH = 256
FEWEST_STEPS = 1500
HELD_OUT_SHARE = 0.1
Batches = Iterable[tuple[Tensor, Tensor]]


class Probes(nn.Module):
    """A classifier for each rate, on standardised features, with the L2 penalty of scikit-learn's C = 1."""

    def __init__(self, train: Labelled, classes: int, rates: Sequence[float]) -> None:
        super().__init__()
        self.rates = rates
        self._decay = 1 / len(train.labels)
        self._mean = train.features.mean(0)
        self._std = train.features.std(0, correction=0).clamp_min(1e-6)
        self.heads = nn.ModuleList(zero_linear(len(self._mean), classes, self._mean.device) for _ in rates)

    def forward(self, features: Tensor) -> Tensor:
        """(samples, rates, classes), from one matrix product."""
        weight = torch.cat([head.get_parameter("weight") for head in self.heads])
        bias = torch.cat([head.get_parameter("bias") for head in self.heads])
        logits = F.linear((features - self._mean) / self._std, weight, bias)
        return logits.unflatten(1, (len(self.rates), -1))

    def losses(self, features: Tensor, labels: Tensor) -> Tensor:
        """(samples, rates)."""
        logits = self(features).flatten(0, 1)
        losses = F.cross_entropy(logits, labels.repeat_interleave(len(self.rates)), reduction="none")
        return losses.view(len(labels), -1)

    def fit(self, batches: Batches, steps: int) -> "Probes":
        groups = [{"params": head.parameters(), "lr": rate} for head, rate in zip(self.heads, self.rates, strict=True)]
        optimiser = torch.optim.SGD(groups, momentum=0.9, weight_decay=self._decay, fused=True)
        fit(optimiser, lambda batch: self.losses(*batch).mean(0).sum(), batches, steps, "probe")
        return self

    @torch.no_grad()
    def best(self, held_out: Labelled) -> int:
        """The best rate's position. A small held-out set measures the loss with much less noise than the accuracy."""
        blocks = zip(held_out.features.split(SCORED_ROWS), held_out.labels.split(SCORED_ROWS), strict=True)
        totals = torch.cat([self.losses(*block) for block in blocks]).sum(0)
        return int(totals.nan_to_num(torch.inf).argmin())

    def score(self, data: Labelled, position: int) -> dict[str, float]:
        """Of the classifier with the rate at this position."""
        scores = classifier_scores(lambda features: self(features)[:, position], data)
        return scores | {"lr": self.rates[position]}


def _held_out(count: int) -> Tensor:
    return torch.from_numpy(held_out_mask(count, HELD_OUT_SHARE))


def linear_probe(train: Labelled, val: Labelled, epochs: int = 30) -> Result:
    """On fixed features. The chosen rate is trained again on the whole training set."""
    classes = int(max(train.labels.max(), val.labels.max())) + 1

    def fitted(data: Labelled, rates: Sequence[float]) -> Probes:
        steps = max(epochs * len(data.labels) // BATCH, FEWEST_STEPS)
        batches = ((data.features[ids], data.labels[ids]) for ids in shuffled(len(data.labels), BATCH, steps))
        return Probes(data, classes, rates).fit(batches, steps)

    held_out = _held_out(len(train.labels))
    best = fitted(train.rows(~held_out), RATES).best(train.rows(held_out))
    scores = fitted(train, [RATES[best]]).score(val, 0)
    return {**scores, "protocol": "cached, standardised features"}


def augmented_probe(
    encoder: ImageEncoder, pair: LabelledPair, device: torch.device, epochs: int = 30, block: int | None = None
) -> Result:
    """The papers' protocol: the frozen backbone sees a fresh crop and flip of each image in each epoch."""
    train, val = pair.embed(encoder, device, block=block)
    held_out = _held_out(len(train.labels))
    fitted_ids = pair.sides(encoder, device).bank[~held_out.numpy()]
    steps = max(epochs * len(fitted_ids) // BATCH, 1)
    encode = torch.no_grad()(scoring_function(encoder, device, block))
    with evaluating(encoder.backbone), torch.enable_grad():
        crops = cropped_batches(encoder, Subset(pair.train, fitted_ids), protocol_view(encoder), BATCH, steps, device)
        batches = ((encode(views), labels) for views, labels in crops)
        probes = Probes(train, len(pair.classes), RATES).fit(batches, steps)
    scores = probes.score(val, probes.best(train.rows(held_out)))
    return {**scores, "protocol": "random crops and flips"}
