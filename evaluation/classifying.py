"""Training a classifier to keep, and labelling images with it.

The head is always fitted to fixed features. The backbone is fine-tuned only if that wins on images set aside.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.progress import say
from ..models.encoders.classifier import Classifier
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources import Dataset, Source, Subset
from ..pipelines.images.views import View
from ..pipelines.randomness import held_out_mask
from .accuracy import SCORED_ROWS, top1_scores
from .features import Labelled, NotFinite, feature_function, map_all
from .finetune import tuned_copy
from .heads import best_penalty, fit_head, of_known_classes
from .intervals import Result
from .pairs import LabelledPair
from .verdict import compare

BATCH = 32
CHOICE_SHARE = 0.15  # of the bank
MOST_FOR_CHOICE = 2000
FEWEST_FOR_CHOICE = 30
CROP_AREA = (0.5, 1.0)
# Batch norm makes a network bear far larger steps than a transformer does.
RATE_WITH_BATCH_NORM = 5e-4
RATE_WITHOUT = 2e-5


class Prediction(NamedTuple):
    name: str
    label: str
    confidence: float


class _Candidate:
    """A backbone with its features of both sides, and the penalty that suits a head on them."""

    def __init__(self, encoder: ImageEncoder, pair: LabelledPair, device: torch.device) -> None:
        self.encoder = encoder
        self.bank, self.val = pair.embed(encoder, device)
        self._classes = len(pair.classes)
        self._penalty = best_penalty(self.bank, self._classes)

    def head(self, train: Labelled) -> nn.Linear:
        return fit_head(train, self._classes, self._penalty)

    def hits(self, scored: Tensor) -> Tensor:
        """On these rows of the bank, of a head that learns from the others."""
        test = self.bank.rows(scored)
        return _predicted(self.head(self.bank.rows(~scored)), test.features) == test.labels


def _predicted(head: nn.Linear, features: Tensor) -> Tensor:
    return torch.cat([head(F.normalize(block)).argmax(1) for block in features.split(SCORED_ROWS)])


def train_classifier(
    encoder: ImageEncoder, dataset: Dataset, device: torch.device, epochs: int, lr: float | None = None
) -> tuple[Classifier, Result]:
    """The classifier, and its scores on images that neither trained nor chose it."""
    encoder.preprocessing = encoder.preprocessing.for_data(dataset.train)
    pair = LabelledPair(dataset.train, dataset.val)
    frozen = _Candidate(encoder, pair, device)
    chosen = _fine_tuned_if_better(frozen, pair, device, epochs, lr) if epochs else frozen
    head = chosen.head(chosen.bank)

    result: Result = {"backbone": "frozen" if chosen is frozen else "fine-tuned", "classes": len(pair.classes)}
    val = of_known_classes(chosen.val, chosen.bank)
    unscored = len(chosen.val.labels) - len(val.labels)
    if unscored:
        say(f"{unscored:,} held-out image(s) are not scored, as their classes have no other image to learn from.")
    if len(val.labels):
        result |= top1_scores(_predicted(head, val.features), val.labels)
    result |= pair.sides(encoder, device).counts()
    if dataset.val is None:
        say("The score is on a held-out fifth of the images. The head that is kept then learns from those too.")
        features = torch.cat([chosen.bank.features, chosen.val.features])
        head = chosen.head(Labelled(features, torch.cat([chosen.bank.labels, chosen.val.labels])))
    return Classifier(chosen.encoder, head, pair.classes), result


def _fine_tuned_if_better(
    frozen: _Candidate, pair: LabelledPair, device: torch.device, epochs: int, lr: float | None
) -> _Candidate:
    encoder = frozen.encoder
    ids = pair.sides(encoder, device).bank
    for_choice = held_out_mask(len(ids), min(CHOICE_SHARE, MOST_FOR_CHOICE / len(ids)))
    if for_choice.sum() < FEWEST_FOR_CHOICE:
        say("The backbone stays frozen: there are too few labels to tell whether fine-tuning would help.")
        return frozen

    view = View(size=encoder.preprocessing.shape, area=CROP_AREA, flip=0)  # a mirrored image may be of another class
    images = Subset(pair.train, ids[~for_choice])
    network, _ = tuned_copy(encoder, images, view, device, epochs, lr or _usual_rate(encoder), BATCH)
    try:
        tuned = _Candidate(network, pair, device)
    except NotFinite:
        say("The backbone stays frozen: fine-tuning diverged. A lower --lr may help.")
        return frozen

    scored = torch.from_numpy(for_choice)
    comparison = compare("frozen", tuned.hits(scored), frozen.hits(scored))
    standard_error = (comparison.high - comparison.low) / 4
    is_better = comparison.difference > standard_error
    say(
        f"On {comparison.samples:,} images set aside, the fine-tuned backbone scores {comparison.score:.1f} and the "
        f"frozen one {comparison.reference:.1f}. The {'fine-tuned' if is_better else 'frozen'} one is kept."
    )
    return tuned if is_better else frozen


def _usual_rate(encoder: ImageEncoder) -> float:
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in encoder.backbone.modules())
    return RATE_WITH_BATCH_NORM if has_batch_norm else RATE_WITHOUT


def predict(classifier: Classifier, source: Source, device: torch.device) -> list[Prediction]:
    """For each readable image. Two numbers are kept of each, however many classes there are."""
    features = feature_function(classifier.encoder)
    head = classifier.head.to(device)

    def best_class(views: Tensor) -> Tensor:
        logits = head(F.normalize(features(views).float()))
        confidences, labels = logits.softmax(1).max(1)
        return torch.stack([labels.float(), confidences], 1)

    ids, rows = map_all(classifier.encoder, source, device, best_class)
    return [
        Prediction(source.name(image), classifier.classes[int(label)], round(confidence, 4))
        for image, (label, confidence) in zip(ids.tolist(), rows.tolist(), strict=True)
    ]
