"""Scoring an image encoder during its run."""

from typing import TYPE_CHECKING

import torch

from ...common.collectives import rank
from ...common.errors import UserError
from ...common.progress import say
from ...common.workers import Workers
from ...evaluation.features import Labelled
from ...evaluation.knn import knn_scores
from ...evaluation.label_free import embed_sample, sample_size
from ...evaluation.pairs import LabelledPair, NoScore
from ...models.encoders.images import ImageEncoder
from ...pipelines.images.decode import open_picture
from ...pipelines.images.pixels import BadImage
from ...pipelines.images.sources import Source
from ...pipelines.randomness import sample_ids
from ..config import Config
from ..monitors import are_classes

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

CHECKED_FILES = 32
PROJECTED = 1000  # points in TensorBoard's projector
TRAINED_VIEWS_PER_PASS = 32  # so the scores without labels take about a hundredth of the run's arithmetic
VIEWS_PER_MINUTE = {"cpu": 5000, "cuda": 500_000}  # a modest guess, for a run whose length is not known yet


def scored_on(train: Source, val: Source | None) -> LabelledPair | None:
    """Beside unlabelled training data, a validation set is scored within itself."""
    for source in filter(None, (train, val)):
        source.require_random_access()
    if val is None:
        return LabelledPair(train, None) if are_classes(len(train.classes), len(train)) else None
    return LabelledPair(train, val) if len(train.classes) > 1 else LabelledPair(val, None)


def _require_readable(source: Source) -> None:
    """So that a broken validation set is found before training, and not after it."""
    headers = [header for _, header in source.map(open_picture, sample_ids(len(source), CHECKED_FILES), Workers())]
    if all(isinstance(header, BadImage) for header in headers):
        raise UserError(f"None of {len(headers)} files tried in {source.path} can be read: {headers[0]}.")


def affordable_passes(config: Config, samples: int, device: torch.device) -> int:
    """The passes through the network that each of a run's scorings may spend on RankMe and LiDAR."""
    steps_per_epoch = max(samples // config.batch_size, 1)
    steps = config.total_steps(steps_per_epoch)
    scorings = steps // (config.best.every or steps_per_epoch) if config.best.score else config.monitor.evaluations
    if config.request.minutes:
        views = config.request.minutes * VIEWS_PER_MINUTE[device.type]
    else:
        views = 2 * config.batch_size * steps
    return int(views / TRAINED_VIEWS_PER_PASS / max(scorings, 1))


class LabelFreeScorer:
    """RankMe and LiDAR, on the same training images each time."""

    def __init__(self, train: Source, config: Config, device: torch.device) -> None:
        self._train = train
        self._device = device
        self._passes = affordable_passes(config, len(train), device)
        self._most_images = config.monitor.samples

    def evaluate(self, encoder: ImageEncoder, batch_size: int | None) -> dict[str, float]:
        images = min(sample_size(encoder, self._passes), self._most_images)
        try:
            return embed_sample(encoder, self._train, self._device, images, batch_size).scores().named()
        except NoScore:  # the loader has named the bad files
            return {}


class ImageScorer:
    """Data that gives no score does not stop a run. The reason is said once."""

    def __init__(self, train: Source, val: Source | None) -> None:
        self.pair: LabelledPair | None = None
        self.latest: tuple[Labelled, Labelled] | None = None  # the bank and validation images of the last scoring
        if val is not None:
            _require_readable(val)
        try:
            self.pair = scored_on(train, val)
        except NoScore as reason:
            self._give_up(reason)

    def _give_up(self, reason: NoScore) -> None:
        self.pair = None
        if rank() == 0:
            say(str(reason))

    def evaluate(
        self,
        encoder: ImageEncoder,
        device: torch.device,
        samples: int,
        board: "SummaryWriter | None",
        batch_size: int | None = None,
    ) -> dict[str, float]:
        if self.pair is None:
            return {}
        self.pair.batch_size = batch_size
        self.latest = None  # its memory is free for the new features
        try:
            bank, val = self.pair.embed(encoder, device, samples)
        except NoScore as reason:
            self._give_up(reason)
            return {}
        self.latest = bank, val
        if board is not None:
            _project(val, self.pair.classes, board)
        scores = knn_scores(bank, val, temperature=encoder.knn_temperature)
        sides = self.pair.sides(encoder, device, samples)
        left_out = {"shared_images": sides.shared_images, "bad_files": sides.bad_files}
        scores |= {name: count for name, count in left_out.items() if count}
        return {f"knn_{name}": value for name, value in scores.items()}


def _project(data: Labelled, classes: list[str], board: "SummaryWriter") -> None:
    count = len(data.labels)
    shown = data.rows(torch.linspace(0, count - 1, min(PROJECTED, count)).long())
    # The projector's file has a line for each name, and tabs between columns.
    names = [" ".join(classes[label].split()) for label in shown.labels.tolist()]
    board.add_embedding(shown.features.cpu(), names, tag="features")
