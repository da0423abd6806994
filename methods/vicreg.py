"""VICReg (Bardes et al. 2022): views agree, while every dimension keeps its variance and none repeats another."""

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
def vicreg_loss(first: Tensor, second: Tensor, invariance: float, variance: float, covariance: float) -> Tensor:
    loss = invariance * F.mse_loss(first, second)
    for view in (gather(first), gather(second)):
        centred = view - view.mean(0)
        variances = centred.square().sum(0) / (len(view) - 1)
        squared_covariances = squared_products(centred, centred) / (len(view) - 1) ** 2 - variances.square().sum()
        loss = loss + variance * F.relu(1 - (variances + 1e-4).sqrt()).mean() / 2
        loss = loss + covariance * squared_covariances / len(variances)
    return loss


class VICReg(Method):
    class Config(MethodConfig):
        widths: tuple[PositiveInt, ...] = (8192, 8192, 8192)
        """The widths of the projector's layers."""
        invariance: NonNegativeFloat = 25.0
        """The weight of the distance between two views."""
        variance: NonNegativeFloat = 25.0
        """The weight of the term that keeps each dimension's variance."""
        covariance: NonNegativeFloat = 1.0
        """The weight of the covariances between dimensions."""

    capturable = True

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.expander = mlp(backbone.width, *config.widths, bias=True)

    def forward(self, batch: Batch) -> Output:
        first, second = (self.expander(self.backbone(view)) for view in batch.views)
        return Output(
            vicreg_loss(first, second, self.config.invariance, self.config.variance, self.config.covariance), first
        )
