"""Adaptation: pretrained weights go on learning from new images, by telling each image's two views from the rest.

The contrastive loss is SimCLR's, but on the backbone's own features. A new head would take up much of a short run,
and would hide from the backbone the very similarities by which its features are then used.
"""

import math

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from ..common.settings import Share
from ..models.adapters import Adapters
from ..models.backbone import Backbone
from ..models.tokens import VisionTransformer
from ..pipelines.batch import Batch
from .base import Output, Part, Setup
from .ops import nt_xent
from .parts.continuation import Continuation


class Adapt(Continuation):
    class Config(Continuation.Config):
        temperature: PositiveFloat = 0.15
        """The softmax temperature of the contrastive loss."""
        rank: PositiveInt = 16
        """The rank of a ViT's adapters."""
        adapter_share: Share = 0.4
        """The share of the learning rate that the adapters get."""
        whole_blocks: NonNegativeInt = 1
        """The last blocks of a ViT, in which every weight learns. The blocks below them get adapters."""
        frozen_share: float = Field(0.5, ge=0, lt=1)
        """The share of a ViT's blocks, from the first, that stays as it is and needs no backward pass."""

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.adapters = None
        if backbone.pretrained and isinstance(backbone, VisionTransformer):
            self.adapters = Adapters(backbone, config.rank, config.whole_blocks, config.frozen_share)

    def forward(self, batch: Batch) -> Output:
        if self.distillation is None:
            return self._contrast(torch.cat([self.backbone(stack) for stack in batch.stacks]))
        features = self.backbone.features(batch.stacks[0])
        contrast = self._contrast(features.pooled)
        loss, terms = self.distillation(features, batch)
        return Output(contrast.loss + loss, contrast.embeddings, metrics=terms | {"contrastive_loss": contrast.loss})

    def _contrast(self, pooled: Tensor) -> Output:
        first, second = pooled.chunk(2)
        loss = nt_xent(first, second, self.config.temperature)
        return Output(loss, first, chance=math.log(2 * self.setup.batch_size - 1))

    def after_update(self, step: int) -> None:
        if self.adapters:
            self.adapters.merge()

    def optimiser_settings(self) -> dict[Part, dict[str, float]]:
        settings = super().optimiser_settings()
        if self.adapters:
            settings[self.adapters] = {"share": self.config.adapter_share}
        return settings

    def describe(self) -> str:
        lines = [super().describe()]
        if self.adapters:
            learning = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
            lines.append(f"{learning:,} weights learn, with adapters of rank {self.config.rank} that are saved merged.")
        return "\n".join(filter(None, lines))
