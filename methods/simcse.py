"""SimCSE (Gao et al. 2021): out of the batch, a sentence picks its paraphrase, or itself under other dropout."""

import math

import torch
from pydantic import PositiveFloat
from torch import nn

from ..common.errors import UserError
from ..models.backbone import Backbone
from ..models.text import tanh_layer
from ..pipelines.batch import Batch
from ..pipelines.text.vocabulary import Sentences
from .base import Method, MethodConfig, Output, Setup
from .ops import batch_infonce


class SimCSE(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 0.05
        """The softmax temperature of the loss."""
        head: bool = True
        """Train with a tanh layer that is dropped afterwards."""

    domain = "text"
    view_count = None  # a third view holds hard negatives
    remedy = "lower optimiser.lr"

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        if len(setup.views) > 1:
            raise UserError("SimCSE has no masked-token loss. Remove views.masked, or use clear-base.")
        self.head = tanh_layer(backbone.width) if config.head else nn.Identity()

    def forward(self, batch: Batch[Sentences]) -> Output:
        anchors, positives, *negatives = self.head(self.backbone(batch.stacks[0])).split(len(batch))
        loss = batch_infonce(anchors, positives, self.config.temperature, torch.cat(negatives) if negatives else None)
        return Output(loss, anchors, chance=math.log(self.candidates))

    @property
    def candidates(self) -> int:
        return (self.setup.views[0] - 1) * self.setup.batch_size

    def describe(self) -> str:
        return f"{self.candidates - 1:,} negatives for each sentence"
