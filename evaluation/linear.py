"""The linear probe. Many learning rates train side by side, and a held-out part of the training set picks one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.encoders.base import evaluating
from ..models.encoders.images import ImageEncoder
from ..pipelines.randomness import held_out_mask
from .features import Labelled, LabelledPair, embed, feature_function
from .supervised import accuracies, cropped_batches, fit, shuffled, zero_linear

RATES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
BATCH = 256
FEWEST_STEPS = 1500
HELD_OUT_SHARE = 0.1
Batches = Iterable[tuple[Tensor, Tensor]]


class Probes(nn.Module):
    """A classifier for each rate, on standardised features, with the L2 penalty of scikit-learn's C = 1."""

    def __init__(self, train: Labelled, classes: int, rates: Sequence[float]) -> None:
        super().__init__()
        self.rates, self._decay = rates, 1 / len(train.labels)
        self._mean, self._std = train.features.mean(0), train.features.std(0, correction=0).clamp_min(1e-6)
        self.heads = nn.ModuleList(zero_linear(len(self._mean), classes, self._mean.device) for _ in rates)

    def forward(self, features: Tensor) -> Tensor:
        """(samples, rates, classes), from one matrix product."""
        weight, bias = (torch.cat([getattr(head, name) for head in self.heads]) for name in ("weight", "bias"))
        return F.linear((features - self._mean) / self._std, weight, bias).unflatten(1, (len(self.rates), -1))

    def fit(self, batches: Batches, steps: int) -> "Probes":
        def loss(batch: tuple[Tensor, Tensor]) -> Tensor:
            features, labels = batch
            return len(self.rates) * F.cross_entropy(
                self(features).flatten(0, 1), labels.repeat_interleave(len(self.rates))
            )

        groups = [{"params": head.parameters(), "lr": rate} for head, rate in zip(self.heads, self.rates, strict=True)]
        fit(torch.optim.SGD(groups, momentum=0.9, weight_decay=self._decay, fused=True), loss, batches, steps, "probe")
        return self

    @torch.no_grad()
    def score(self, data: Labelled) -> list[dict[str, float]]:
        """For each rate, a block of samples at a time."""
        blocks = zip(data.features.split(4096), data.labels.split(4096), strict=True)
        parts = [
            (len(labels), [accuracies(each, labels) for each in self(features).unbind(1)])
            for features, labels in blocks
        ]
        return [
            {
                name: sum(count * scores[rate][name] for count, scores in parts) / len(data.labels)
                for name in ("top1", "top5", "loss")
            }
            for rate in range(len(self.rates))
        ]


def _held_out(count: int) -> Tensor:
    return torch.from_numpy(held_out_mask(count, HELD_OUT_SHARE))


def _choose(probes: Probes, held_out: Labelled) -> int:
    """By the loss, which a small held-out set measures with much less noise than the accuracy."""
    return int(np.argmin(np.nan_to_num([scores["loss"] for scores in probes.score(held_out)], nan=np.inf)))


def _steps(samples: int, epochs: int) -> int:
    return max(epochs * samples // BATCH, FEWEST_STEPS)


def linear_probe(train: Labelled, val: Labelled, epochs: int = 30) -> dict[str, Any]:
    """On fixed features. The chosen rate is trained again on the whole training set."""
    classes, held_out = int(max(train.labels.max(), val.labels.max())) + 1, _held_out(len(train.labels))

    def fitted(data: Labelled, rates: Sequence[float]) -> Probes:
        steps = _steps(len(data.labels), epochs)
        batches = ((data.features[ids], data.labels[ids]) for ids in shuffled(len(data.labels), BATCH, steps))
        return Probes(data, classes, rates).fit(batches, steps)

    rate = RATES[_choose(fitted(train.rows(~held_out), RATES), train.rows(held_out))]
    return fitted(train, [rate]).score(val)[0] | {"lr": rate, "protocol": "cached, standardised features"}


def augmented_probe(
    encoder: ImageEncoder, pair: LabelledPair, device: torch.device, epochs: int = 30, block: int | None = None
) -> dict[str, Any]:
    """The papers' protocol: the frozen backbone sees a fresh crop and flip of each image in each epoch."""
    ids, features = embed(encoder, pair.train, device, pair.train_ids, block)
    train = Labelled(features, torch.tensor(pair.train.labels, dtype=torch.long, device=device)[ids])
    held_out = _held_out(len(ids))
    kept = ids.cpu()[~held_out].numpy()
    steps, encode = max(epochs * len(kept) // BATCH, 1), torch.no_grad()(feature_function(encoder, block))
    with evaluating(encoder.backbone), torch.enable_grad():
        batches = (
            (encode(views), labels)
            for views, labels in cropped_batches(encoder, pair.train, kept, BATCH, steps, device)
        )
        probes = Probes(train, len(pair.classes), RATES).fit(batches, steps)
    best = _choose(probes, train.rows(held_out))
    return probes.score(pair.embed_val(encoder, device, block=block))[best] | {
        "lr": RATES[best],
        "protocol": "random crops and flips",
    }
