"""Adaptation: pretrained weights go on learning from new images, by telling each image's two views from the rest.

The contrastive loss is SimCLR's, but on the backbone's own features. A new head would take up much of a short run,
and would hide from the backbone the very similarities by which its features are then used.
"""

import math

from pydantic import PositiveFloat
from torch import Tensor

from ..pipelines.batch import Batch
from .base import Output
from .ops import nt_xent
from .parts.adapting import Adaptable, Adapting
from .parts.continuation import Continuation


class Adapt(Adaptable, Continuation):
    class Config(Adapting, Continuation.Config):
        temperature: PositiveFloat = 0.15
        """The softmax temperature of the contrastive loss."""

    def forward(self, batch: Batch) -> Output:
        if self.distillation is None:
            return self._contrast(self.backbone(batch.stacks))
        features = self.backbone.features(batch.stacks[0])
        contrast = self._contrast(features.pooled)
        loss, terms = self.distillation(features, batch)
        return Output(contrast.loss + loss, contrast.embeddings, metrics=terms | {"contrastive_loss": contrast.loss})

    def _contrast(self, pooled: Tensor) -> Output:
        first, second = pooled.chunk(2)
        loss = nt_xent(first, second, self.config.temperature)
        return Output(loss, first, chance=math.log(2 * self.setup.batch_size - 1))
