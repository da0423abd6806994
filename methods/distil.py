"""Distillation: a student learns the pooled features and the map of a frozen teacher, such as DINOv2."""

from ..common.errors import UserError
from ..models.backbone import Backbone
from ..pipelines.batch import Batch
from .base import Output, Setup
from .parts.continuation import Continuation


class Distil(Continuation):
    view_count = 1

    def __init__(self, config: Continuation.Config, backbone: Backbone, setup: Setup) -> None:
        if not config.teacher:
            raise UserError("Distillation needs a teacher. Give --teacher, such as facebook/dinov2-small.")
        super().__init__(config, backbone, setup)

    def forward(self, batch: Batch) -> Output:
        assert self.distillation is not None
        features = self.backbone.features(batch.stacks[0])
        loss, terms = self.distillation(features, batch)
        return Output(loss, features.pooled, metrics=terms)
