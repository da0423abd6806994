"""LeJEPA (Balestriero and LeCun 2025): an image's views agree, and SIGReg keeps the embeddings Gaussian."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from ..common.settings import Share
from ..models.backbone import Backbone
from ..models.heads import mlp
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import full_precision, sigreg


@full_precision
def invariance(embeddings: Tensor, global_views: int) -> Tensor:
    """The mean squared difference of (views, images, width) from each image's mean over its global views."""
    return (embeddings - embeddings[:global_views].mean(0)).square().mean()


class LeJEPA(Method):
    class Config(MethodConfig):
        sigreg_weight: Share = 0.05
        """The paper's λ. SIGReg grows with the batch, so a much larger batch needs less of it."""
        directions: PositiveInt = 1024
        """The random directions along which SIGReg looks, drawn afresh in every step."""
        hidden: PositiveInt = 2048
        """The width of the projector's hidden layers."""
        width: PositiveInt = 512
        """The width of the embedding that the loss sees."""

    capturable = True
    view_count = None
    remedy = "raise method.sigreg_weight, or lower optimiser.lr"
    directions: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.projector = mlp(backbone.width, config.hidden, config.hidden, config.width, last_bias=True)

    def draw(self, batch: Batch) -> None:
        shape = self.config.directions, self.config.width
        self.set_drawn(batch, directions=torch.randn(shape, generator=batch.shared_generator()))

    def forward(self, batch: Batch) -> Output:
        embeddings = self.projector(self.backbone(batch.stacks)).unflatten(0, (-1, len(batch)))
        invariance_loss = invariance(embeddings, global_views=self.setup.views[0])
        sigreg_loss = sigreg(embeddings, self.directions)
        loss = invariance_loss.lerp(sigreg_loss, self.config.sigreg_weight)
        return Output(loss, embeddings[0], metrics={"invariance_loss": invariance_loss, "sigreg_loss": sigreg_loss})
