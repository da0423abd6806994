"""Novel category discovery (after Qing et al. 2021): cluster images of new classes, helped by labelled ones."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..common.errors import UserError
from ..common.settings import Share
from ..models.backbone import Backbone
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import full_precision, gather, unit
from .rotation import quarter_turns


def neighbour_pairs(features: Tensor, members: Tensor, temperature: float, threshold: float) -> Tensor:
    """Among `members`: the pairs whose symmetric-SNE probability is over `threshold` times the uniform one."""
    vectors = unit(features.detach())
    same = torch.eye(len(features), dtype=torch.bool, device=features.device)
    chances = (2 * vectors @ vectors.T / temperature).masked_fill(same | ~members, -1e9).softmax(1)
    return ((chances + chances.T) / 2 > threshold / (members.sum() - 1).clamp_min(1)) | same


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """0 over an empty set."""
    return (values * mask).sum() / mask.sum().clamp_min(1)


class NovelCategories(Method):
    class Config(MethodConfig):
        new_classes: int = Field(5, ge=2)
        """The number of new classes to find."""
        temperature: PositiveFloat = 0.1
        """The temperature of the neighbour probabilities (T)."""
        threshold: PositiveFloat = 2.0
        """Two images are alike if their neighbour probability is this many times the uniform one."""
        pair_weight: NonNegativeFloat = 1.0
        """The weight of the loss on pairs of unlabelled images."""
        pair_from: Share = 0.0
        """The share of the run after which pairs count. Earlier features are too poor to judge them."""
        across_views: bool = False
        """Score a pair between different views, as AutoNovel does."""
        pseudo_weight: NonNegativeFloat = 0.05
        """The weight of the loss on pseudo-labels."""
        rotation_weight: NonNegativeFloat = 1.0
        """The weight of the rotation loss."""
        rotation_stride: PositiveInt = 1
        """One image in this many is turned for the rotation loss."""
        consistency_weight: NonNegativeFloat = 5.0
        """The weight of the agreement between two views."""
        ramp: Share = 0.25
        """The share of the run over which the pseudo-label and consistency weights rise."""
        pseudo_from: Share = 0.0
        """The share of the run after pair_from for which pseudo-labels wait. Above 0 is the staged variant."""

    known: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        labels = torch.full((setup.samples,), -1) if setup.labels is None else setup.labels.long()
        self.withheld = bool((labels >= 0).all())
        self.old_classes = int(labels.max()) + 1 - config.new_classes * self.withheld
        if self.old_classes < 1:
            raise UserError(
                "Novel category discovery needs a folder for each known class and a folder named `unlabelled`; "
                f"or, to test it, more than {config.new_classes} labelled classes."
            )
        self.register_buffer("known", torch.where(labels < self.old_classes, labels, -1), persistent=False)
        self.cluster_head = nn.Linear(backbone.width, config.new_classes)
        self.joint_head = nn.Linear(backbone.width, self.old_classes + config.new_classes)
        self.rotation_head = nn.Linear(backbone.width, 4) if config.rotation_weight else None
        self.needs_square_views = self.rotation_head is not None
        self.progress = 0.0

    def before_step(self, step: int) -> None:
        self.progress = step / self.setup.steps

    def ramp(self, delay: float) -> float:
        risen = min((self.progress - self.config.pair_from - delay) / max(self.config.ramp, 1e-9), 1)
        return math.exp(-5 * (1 - risen) ** 2) if risen >= 0 else 0.0

    def forward(self, batch: Batch) -> Output:
        features = self.backbone(batch.stacks)
        by_image = gather(features.unflatten(0, (2, -1)).transpose(0, 1))
        loss, positives = self.loss(by_image, self.known[gather(batch.ids)])
        if self.rotation_head is not None:
            images, turns = quarter_turns(batch.views[0][:: self.config.rotation_stride])
            loss = loss + self.config.rotation_weight * F.cross_entropy(
                self.rotation_head(self.backbone(images)), turns
            )
        return Output(loss, metrics={"positive_pairs": positives})

    @full_precision
    def loss(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """From (images, 2, width) features: the loss without its rotation term, and the share of positive pairs."""
        config = self.config
        new = labels < 0
        clusters = self.cluster_head(features).softmax(2)
        logits = self.joint_head(features)
        pairs = new[:, None] & new & (new.sum() > 1)
        alike = neighbour_pairs(features[:, 0], new, config.temperature, config.threshold)
        overlap = clusters[:, 0] @ clusters[:, int(config.across_views)].T
        pairwise = masked_mean(-(torch.where(alike, overlap, 1 - overlap).clamp_min(0) + 1e-7).log(), pairs)

        targets = torch.where(new, self.old_classes + clusters[:, 0].argmax(1), labels)
        errors = F.cross_entropy(logits[:, 0], targets, reduction="none")
        consistency = F.mse_loss(*clusters.unbind(1)) + F.mse_loss(*logits.softmax(2).unbind(1))
        loss = (
            masked_mean(errors, ~new)
            + config.pair_weight * (self.progress >= config.pair_from) * pairwise
            + config.pseudo_weight * self.ramp(config.pseudo_from) * masked_mean(errors, new)
            + config.consistency_weight * self.ramp(0) * consistency
        )
        return loss, masked_mean(alike.to(loss.dtype), pairs)

    def clusters(self, final: bool) -> Tensor | None:
        if not final:
            return None
        logits = self.encode_all(lambda batch: self.cluster_head(self.backbone(batch.views[0])), 0, augmented=False)
        return torch.where(self.known < 0, logits.argmax(1), -1)

    def describe(self) -> str:
        source = "Every image has a label, so those of the last classes are withheld: " if self.withheld else ""
        return f"{source}{self.old_classes} known classes, and {self.config.new_classes} new ones to find"
