"""Images."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from ...common.errors import UserError
from ...common.ownership import save_picture
from ...evaluation.clustering import agreement, cluster_scores, write_clusters
from ...evaluation.pictures import contact_sheet, displayable
from ...methods import Method
from ...models.encoders.base import evaluating
from ...models.encoders.images import ImageEncoder, load_image_encoder, starting_weights
from ...models.memory import scoring_batch_size
from ...models.vision import TORCHVISION_RESNET
from ...pipelines.batch import Batch
from ...pipelines.images.loaders.cache_budget import within_limit
from ...pipelines.images.sources import open_dataset
from ...pipelines.images.sources.resuming import as_first_read, describe_change
from ...pipelines.images.views import Ramp, by_resolution
from ...pipelines.order import Order, Sweep
from ..run_record import stored_fingerprint, weights_to_build_from
from .base import BatchMemory, Task
from .image_scores import ImageScorer, LabelFreeScorer
from .image_settings import ImageConfig, open_feed, preprocessing_for, settled_preprocessing

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class ImageTask(Task[ImageConfig]):
    Config = ImageConfig
    samples_are = "images"
    encoder: ImageEncoder

    def __init__(
        self, config: ImageConfig, device: torch.device, dtype: torch.dtype, network: nn.Module | None
    ) -> None:
        super().__init__(config, device, dtype, network)
        stored = stored_fingerprint(config.out.expanduser()) if config.out else None
        self.dataset = open_dataset(config.data, config.val)
        self.dataset.train.require_random_access()
        earlier = as_first_read(self.dataset, config.data, stored)
        self.source = earlier or self.dataset.train
        self._fingerprint = stored if earlier else None
        self.samples = len(self.source)
        self.labels = torch.tensor(self.source.labels)
        self.views = tuple(each.count for each in by_resolution(config.views.values()))
        self.scorer = ImageScorer(self.dataset.train, self.dataset.val)
        self._label_free = LabelFreeScorer(self.source, config, device)

        wanted = preprocessing_for(config, self.source)
        start = starting_weights(config.weights, config.backbone)
        if start:
            start = weights_to_build_from(start, config.out)
            self.encoder = load_image_encoder(start, wanted, config.backbone, network, options=config.backbone_options)
            self.encoder.preprocessing = settled_preprocessing(config, self.encoder.preprocessing)
            self.backbone.pretrained = True
        else:
            backbone = network or config.backbone or "resnet18"
            options = config.backbone_options
            if config.zero_init_residual and isinstance(backbone, str) and TORCHVISION_RESNET.fullmatch(backbone):
                options = {"zero_init_residual": True, **options}
            self.encoder = ImageEncoder.untrained(backbone, wanted, options)
        self.encoder.with_front(config.front)
        self._ramp = self._usable_ramp()
        self.scoring_batch: int | None = None
        # Clusters seldom change, so their latest scores are kept.
        self._latest_clusters = torch.empty(0, dtype=torch.long)
        self._latest_scores: dict[str, float] = {}

    def _usable_ramp(self) -> Ramp:
        """A backbone that takes no smaller views, such as Swin, trains at the full size throughout."""
        ramp = self.config.ramp
        self.encoder.check_sizes(self._view_sides([1]))
        if ramp.first < 1:
            # On a copy, as transformers' Swin shrinks its windows for good when it meets a small view.
            trial = replace(self.encoder, backbone=copy.deepcopy(self.backbone))
            try:
                trial.check_sizes(self._view_sides(ramp.scales()))
            except UserError:
                return Ramp()
        return ramp

    def _view_sides(self, scales: Iterable[float]) -> list[int]:
        shapes = [view.scaled(scale).shape for scale in scales for view in self.config.views.values()]
        return sorted({side for shape in shapes for side in shape})

    @property
    def has_validation_set(self) -> bool:
        return self.dataset.val is not None

    def describe(self) -> str:
        lines = [self.dataset.account()]
        if self.samples != len(self.dataset.train):
            lines.append(f"This run began on all {self.samples:,} images, so it goes on training on all of them.")
        lines.append(f"Pixels: {self.encoder.preprocessing.format}; backbone {self.encoder.architecture.name}")
        if self._ramp != self.config.ramp:
            lines.append("The backbone cannot take smaller views, so the ramp is left out.")
        return "\n".join(lines)

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or self.source.fingerprint()
        return self._fingerprint

    def describe_change(self, stored: str) -> str:
        return describe_change(stored, self.fingerprint())

    def open_loader(self, scratch: Path) -> str:
        # Half precision would merge neighbouring levels of deep images before the network sees them.
        dtype = (
            torch.promote_types(self.dtype, torch.float32) if self.encoder.preprocessing.format.bits > 8 else self.dtype
        )
        config = self.config
        if config.memory and self.device.type == "cpu":
            config = config.model_copy(update={"loading": within_limit(config.loading, config.memory)})
        self.feed = open_feed(config, self.source, self.encoder.preprocessing, self.device, dtype, scratch)
        self.stage_seconds = self.feed.reader.seconds
        return self.feed.choice

    def batches(self, order: Order, steps: Iterable[int]) -> Iterator[Batch]:
        total = self.config.total_steps(order.steps_per_epoch)
        for scale, stage in groupby(steps, lambda step: self._ramp.scale(step / total)):
            self.feed.set_scale(scale)
            yield from self.feed.batches(order, stage)

    def check_method(self, method: Method) -> None:
        if method.needs_square_views and any(len(set(view.shape)) > 1 for view in self.config.views.values()):
            raise UserError(f"{type(method).__name__} needs square views. Give each view's size as one number.")

    def batch_memory(self, order: Order) -> BatchMemory:
        images = len(order.places)
        channels = self.encoder.preprocessing.format.channels
        resolutions = by_resolution(self.config.views.values())
        shapes = [(each.count * images, channels, *each.shape) for each in resolutions]
        return BatchMemory(shapes, self.feed.reserved_bytes(images))

    def size_scoring(self, spare: int) -> int:
        preprocessing = self.encoder.preprocessing
        shape = preprocessing.format.channels, max(preprocessing.shape)
        self.scoring_batch = scoring_batch_size(self.backbone, *shape, self.device, spare)
        return self.scoring_batch

    def work(self, steps: range, order: Order) -> float:
        total = self.config.total_steps(order.steps_per_epoch)
        sampled = steps[:: max(len(steps) // 1000, 1)]
        return len(steps) * fmean(self._share_of_work(step / total) for step in sampled)

    def _share_of_work(self, progress: float) -> float:
        return self._ramp.scale(progress) ** 2 * (1 - self.config.drop_tokens.share(progress))

    def sweep(self, order: Order, step: int, augmented: bool) -> Iterator[Batch]:
        return self.feed.sweep(Sweep(order, step), augmented)

    def read_method(self, method: Method) -> dict[str, float]:
        clusters = method.clusters(final=False)
        if clusters is not None and not torch.equal(clusters.cpu(), self._latest_clusters):
            self._latest_clusters = clusters.to("cpu", copy=True)
            self._latest_scores = self._cluster_scores(self._latest_clusters, final=False)
        return {"nmi_labels": self._latest_scores["nmi"]} if self._latest_scores else {}

    def _cluster_scores(self, clusters: Tensor, final: bool) -> dict[str, float]:
        assert self.labels is not None
        clusters = clusters.cpu()
        known = (clusters >= 0) & (self.labels >= 0)
        if not known.any() or len(self.source.classes) < 2:
            return {}
        if final:
            return cluster_scores(clusters[known], self.labels[known])
        return agreement(clusters[known], self.labels[known], matched=False)

    def write_outputs(self, method: Method, order: Order, run: Path | None) -> dict[str, float]:
        clusters = method.clusters(final=True)
        if run is None:
            return {}
        if type(method).pictures is not Method.pictures:
            self.feed.set_scale(1)
            (batch,) = self.feed.batches(order, [0])
            with evaluating(method):
                columns = [displayable(column[:8], self.encoder.preprocessing) for column in method.pictures(batch)]
            save_picture(contact_sheet(columns), run / "pictures.png")
        if clusters is None:
            return {}
        write_clusters(run / "clusters.csv", self.source, clusters, self.feed.reader.bad)
        return {f"cluster_{name}": value for name, value in self._cluster_scores(clusters, final=True).items()}

    def evaluate(self, samples: int, board: "SummaryWriter | None") -> dict[str, float]:
        scores = self.scorer.evaluate(self.encoder, self.device, samples, board, self.scoring_batch)
        return scores | self._label_free.evaluate(self.encoder, self.scoring_batch)

    def show(self, batch: Batch, board: "SummaryWriter") -> None:
        columns = [displayable(view[:8], self.encoder.preprocessing) for view in batch.views]
        board.add_image("views", np.asarray(contact_sheet(columns)), 1, dataformats="HWC")

    def bad_files(self) -> dict[str, str]:
        return {self.source.name(image): why for image, why in self.feed.reader.bad.items()}
