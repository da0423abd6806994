"""Is it learning? Signs that need no labels, alarms with remedies, and an online probe where there are labels."""

import math
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ..common.collectives import all_sum_, gather, ranks
from ..common.memory import GIB, peak_memory
from ..common.settings import Settings
from ..methods import Method, Output
from ..methods.ops import full_precision, unit
from ..pipelines.batch import Batch

LOWEST_SPREAD = 0.1
LOWEST_RANK = 2.5
LOWEST_PROTOTYPE_USE = 0.05
AT_CHANCE = 0.005
PATIENCE = 3  # readings in a row
GRACE_STEPS = 20, 1000  # before any alarm: a tenth of the run, within these bounds
PROBE_RATE = 0.01
PROBE_WINDOW = 500  # labelled samples, over which its accuracy is a moving average
FEWEST_PROBED = 15
MOST_CLASSES = 25_000


class Monitoring(Settings):
    every: PositiveInt | None = None
    """Steps between log lines. Null means a hundredth of the run, from 1 to 50."""
    evaluations: NonNegativeInt = 4
    """How often the run is scored, the last time at its end. Images are scored even without labels."""
    samples: PositiveInt = 10_000
    """The most samples of each set that a scoring uses. The last one uses ten times as many."""
    probe: bool = True
    """Where there are labels, train a linear classifier beside the method, and log its accuracy."""
    profile: bool = False
    """Write a profiler trace of three early steps to trace.json."""


def are_classes(folders: int, samples: int) -> bool:
    """A folder for every image or two, or a vast number of them, is a filing system and not a labelling."""
    return 1 < folders <= min(samples // 2, MOST_CLASSES)


@full_precision
def spread(embeddings: Tensor) -> Tensor:
    """Of unit vectors about their mean: 1 if they cover the sphere, 0 if they are all the same."""
    return unit(embeddings).var(0).sum().sqrt()


@full_precision
def effective_rank(embeddings: Tensor) -> Tensor:
    """The exponential of the entropy of the variance's shares among the principal directions."""
    centred = unit(embeddings) - unit(embeddings).mean(0)
    gram = centred @ centred.T if len(centred) < centred.shape[1] else centred.T @ centred
    return _perplexity(torch.linalg.eigvalsh(gram.nan_to_num(0, 0, 0)).clamp_min(0))


def prototype_use(scores: Tensor) -> Tensor:
    """The effective number of prototypes that samples are nearest to, as a share of the most there could be."""
    counts = all_sum_(torch.bincount(scores.argmax(1), minlength=scores.shape[1]))
    return _perplexity(counts.float()) / min(scores.shape[1], len(scores) * ranks())


def _perplexity(weights: Tensor) -> Tensor:
    return torch.special.entr(weights / weights.sum().clamp_min(1e-20)).sum().exp()


class Alarms:
    def __init__(self, method: Method) -> None:
        self._remedy = method.remedy
        self._streaks = Counter[str]()
        self._grace = min(max(method.setup.steps // 10, GRACE_STEPS[0]), GRACE_STEPS[1])
        self._lowest_rank = min(LOWEST_RANK, method.setup.batch_size / 8)

    def check(self, step: int, values: dict[str, float], chance: float | None) -> str | None:
        """A message when a sign of collapse has lasted, once for each spell."""
        signs = {
            "the embeddings are nearly all the same": values.get("spread", 1) < LOWEST_SPREAD,
            "the embeddings vary in only one or two directions": values.get("effective_rank", math.inf)
            < self._lowest_rank,
            "few prototypes are in use": values.get("prototype_use", 1) < LOWEST_PROTOTYPE_USE,
            "the loss sits at that of guessing": chance is not None and abs(values["loss"] / chance - 1) < AT_CHANCE,
        }
        for sign, seen in signs.items():
            self._streaks[sign] = self._streaks[sign] + 1 if seen and step > self._grace else 0
        lasting = [sign for sign in signs if self._streaks[sign] == PATIENCE]
        return f"ALARM, collapse at step {step}: {', and '.join(lasting)}. Remedy: {self._remedy}." if lasting else None


class OnlineProbe(nn.Module):
    """A linear classifier on the detached features of training views, scored on each batch before it learns from it."""

    labels: Tensor
    weight: Tensor
    velocity: Tensor
    tally: Tensor  # the labelled samples that it got right, and that it saw; older ones count for less

    def __init__(self, labels: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("labels", labels.long(), persistent=False)
        self.register_buffer("weight", torch.zeros(int(labels.max()) + 1, width + 1))
        self.register_buffer("velocity", torch.zeros_like(self.weight))
        self.register_buffer("tally", torch.zeros(2))
        self.register_load_state_dict_pre_hook(self._allow_no_tally)

    @staticmethod
    def _allow_no_tally(probe: "OnlineProbe", state: dict[str, Tensor], prefix: str, *_: object) -> None:
        """The checkpoints of version 0.1.0 have none."""
        state.setdefault(f"{prefix}tally", probe.tally)

    @torch.no_grad()
    def forward(self, ids: Tensor, features: Tensor) -> None:
        """One step of SGD on softmax regression, written out, which spares it a graph and an optimiser."""
        labels = self.labels[ids]
        known = (labels >= 0).float()
        features = features.float().nan_to_num(0, 0, 0)
        standardised = (features - features.mean(0)) / (features.std(0, correction=0) + 1e-6)
        features = F.pad(standardised, (0, 1), value=1.0)
        shares = (features @ self.weight.T).softmax(1)
        right = (shares.argmax(1) == labels).sum()
        seen = known.sum()
        self.tally.mul_(torch.exp(-seen / PROBE_WINDOW)).add_(torch.stack([right, seen]))
        errors = shares.scatter_add_(1, labels.clamp_min(0)[:, None], -known[:, None]) * known[:, None]
        self.velocity.mul_(0.9).addmm_(errors.T, features, alpha=1 / len(ids))
        self.weight.sub_(self.velocity, alpha=PROBE_RATE)

    def accuracy(self) -> Tensor:
        """In percent, over the recent labelled samples. It is NaN until there have been enough to tell."""
        right, seen = self.tally
        return torch.where(seen >= FEWEST_PROBED, 100 * right / seen, math.nan)


class Monitors:
    """They read a method's outputs and its backbone's features, and stay out of the method."""

    def __init__(self, method: Method, labels: Tensor | None, settings: Monitoring, device: torch.device) -> None:
        self._alarms = Alarms(method)
        self.probe: OnlineProbe | None = None
        if settings.probe and labels is not None and are_classes(int(labels.max()) + 1, len(labels)):
            self.probe = OnlineProbe(labels, method.backbone.width).to(device)
        self._features: Tensor | None = None
        self._latest: Tensor | None = None
        self._device = device
        # Neither hook runs in a replayed CUDA graph, which refreshes the tensor that they last kept.
        method.register_forward_pre_hook(self._forget)
        method.backbone.register_forward_hook(self._tap)

    def _forget(self, *_: object) -> None:
        self._features = None

    def _tap(self, backbone: nn.Module, _: object, features: Tensor) -> None:
        if self._features is None and backbone.training and torch.is_grad_enabled():
            self._features = features.detach()

    def observe(self, batch: Batch[Any], output: Output) -> None:
        """After each step. The backbone's first rows are the batch's first view."""
        features = self._features if output.features is None else output.features
        if features is not None:
            features = features[: len(batch)]
            self._latest = features.flatten(2).mean(2) if features.ndim > 2 else features
            if self.probe is not None:  # every rank holds the same probe
                self.probe(gather(batch.ids), gather(self._latest))

    @torch.no_grad()
    def read(self, step: int, output: Output) -> dict[str, Any]:
        """At logging time, on every rank. This is where the host waits for the device."""
        values = {
            name: all_sum_(value.detach().double().clone()) / ranks()
            for name, value in {"loss": output.loss, **output.metrics}.items()
        }
        watched = self._latest if output.embeddings is None else output.embeddings
        if watched is not None:
            watched = gather(watched.detach())[:1024]
            values |= {"spread": spread(watched), "effective_rank": effective_rank(watched)}
        if output.scores is not None:
            values["prototype_use"] = prototype_use(output.scores)
        if self.probe is not None and self._latest is not None:
            values["online_probe"] = self.probe.accuracy()
        numbers = {name: value.item() for name, value in values.items()}
        alarm = None if output.settling else self._alarms.check(step, numbers, output.chance)
        readings: dict[str, Any] = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        readings["peak_memory_gib"] = peak_memory(self._device) / GIB
        return readings | ({"alarm": alarm} if alarm else {})
