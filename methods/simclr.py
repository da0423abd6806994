"""SimCLR (Chen et al. 2020): each view picks its twin out of the batch."""

import math

from pydantic import PositiveFloat, PositiveInt
from torch import nn

from ..models.backbone import Backbone
from ..models.heads import mlp, small_weights
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import nt_xent


def _projection_head(features: int, width: int) -> nn.Module:
    scale_only = nn.BatchNorm1d(width)
    scale_only.bias.requires_grad_(False)
    return small_weights(mlp(features, features, width).append(scale_only))


class SimCLR(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 0.1
        """The softmax temperature of the loss."""
        head: bool = True
        """With false, the loss sees the backbone's own features. They learn sooner, and want a lower temperature."""
        width: PositiveInt = 128
        """The width of the head's output, which the loss sees."""
        add_directions: bool = False
        """Add the losses of the two directions, as the authors' learning rates assume, instead of averaging them."""

    capturable = True

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.head = _projection_head(backbone.width, config.width) if config.head else nn.Identity()

    def forward(self, batch: Batch) -> Output:
        first, second = self.head(self.backbone(batch.stacks)).chunk(2)
        directions = 2 if self.config.add_directions else 1
        loss = directions * nt_xent(first, second, self.config.temperature)
        return Output(loss, first, chance=directions * math.log(2 * self.setup.batch_size - 1))

    def describe(self) -> str:
        return f"{2 * self.setup.batch_size - 2:,} negatives for each view"
