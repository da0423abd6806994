"""Barlow Twins (Zbontar et al. 2021): make the two views' cross-correlation the identity."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from ..models.backbone import Backbone
from ..models.heads import mlp
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import full_precision, gather
from .ops.correlation import squared_products


@full_precision
def barlow_twins_loss(first: Tensor, second: Tensor, redundancy_weight: float) -> Tensor:
    first, second = (F.batch_norm(gather(view), None, None, training=True) for view in (first, second))
    diagonal = (first * second).mean(0)  # of the cross-correlation
    redundancy = squared_products(first, second) / len(first) ** 2 - diagonal.square().sum()
    return (diagonal - 1).square().sum() + redundancy_weight * redundancy


class BarlowTwins(Method):
    class Config(MethodConfig):
        widths: tuple[PositiveInt, ...] = (8192, 8192, 8192)
        """The widths of the projector's layers."""
        redundancy_weight: NonNegativeFloat = 0.005
        """The weight of the correlations between different dimensions (lambda)."""

    capturable = True

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.projector = mlp(backbone.width, *config.widths)

    def forward(self, batch: Batch) -> Output:
        first, second = (self.projector(self.backbone(view)) for view in batch.views)
        return Output(barlow_twins_loss(first, second, self.config.redundancy_weight), first)
