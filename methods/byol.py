"""BYOL (Grill et al. 2020): predict a momentum copy's projection of the other view."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ..common.settings import Share
from ..models.backbone import Backbone, momentum_copy
from ..models.heads import mlp
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import annealed_momentum, momentum_update, unit


def byol_loss(predictions: list[Tensor], targets: list[Tensor]) -> Tensor:
    """Squared distances between unit vectors, each view's prediction against the other's target, added."""
    differences = unit(torch.stack(predictions)) - unit(torch.stack(targets[::-1]).detach())
    return 2 * differences.square().sum(-1).mean()


class BYOL(Method):
    class Config(MethodConfig):
        momentum: Share = 0.99
        """The EMA momentum of the target at the start. It rises to 1."""
        hidden: PositiveInt = 4096
        """The width of the head's hidden layers."""
        width: PositiveInt = 256
        """The width of the embedding that the loss sees."""
        predictor: bool = True
        """Use the predictor. Without it, the features collapse."""

    capturable = True
    remedy = "keep method.predictor on, raise method.momentum, or lower optimiser.lr"
    momentum: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.projector = mlp(backbone.width, config.hidden, config.width, bias=True)
        self.predictor = (
            mlp(config.width, config.hidden, config.width, bias=True) if config.predictor else nn.Identity()
        )
        self.target = momentum_copy(self.online)
        self.register_scalar("momentum", config.momentum)

    @property
    def online(self) -> nn.Module:
        return nn.Sequential(self.backbone, self.projector)

    def before_step(self, step: int) -> None:
        self.momentum.fill_(annealed_momentum(self.config.momentum, step / self.setup.steps))

    def forward(self, batch: Batch) -> Output:
        # A pass for each view: sharing one would change the batch-norm statistics.
        projections = [self.online(view) for view in batch.views]
        with torch.no_grad():
            targets = [self.target(view) for view in batch.views]
        return Output(byol_loss([self.predictor(each) for each in projections], targets), projections[0])

    def after_update(self, step: int) -> None:
        momentum_update(self.target, self.online, self.momentum)
