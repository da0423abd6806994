"""LEWEL-B (Huang et al. 2022): BYOL on the global embedding and on embeddings aligned across views."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ..common.settings import Share
from ..models.backbone import Backbone, momentum_copy
from ..models.heads import mlp
from ..pipelines.batch import Batch
from .base import Method, Output, Setup
from .byol import byol_loss
from .ops import annealed_momentum, momentum_update
from .parts.alignment import AlignedEncoder, AlignedHead, AlignmentConfig, on_vectors


class LewelB(Method):
    class Config(AlignmentConfig):
        momentum: Share = 0.98
        """The EMA momentum of the target at the start. It rises to 1."""
        hidden: PositiveInt = 4096
        """The width of the head's hidden layers."""
        averaged_norm: bool = False
        """EMAN: the target normalises by averaged statistics, and processes share none."""

    capturable = True
    remedy = "raise method.momentum, or lower optimiser.lr"
    momentum: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.shares_batch_norm = not config.averaged_norm
        self.head = AlignedHead(config, backbone.width, lambda: self._mlp(backbone.width))
        self.whole_predictor = self._mlp(config.width)
        self.aligned_predictor = self._mlp(config.width)
        self.target = momentum_copy(self.online)
        self.register_scalar("momentum", config.momentum)

    def _mlp(self, inputs: int) -> nn.Module:
        network = mlp(inputs, self.config.hidden, self.config.width)
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        return network

    @property
    def online(self) -> AlignedEncoder:
        return AlignedEncoder(self.backbone, self.head)

    def before_step(self, step: int) -> None:
        self.momentum.fill_(annealed_momentum(self.config.momentum, step / self.setup.steps))

    def forward(self, batch: Batch) -> Output:
        projections = [self.online(view) for view in batch.views]
        with torch.no_grad():
            self.target.train(not self.config.averaged_norm)
            targets = [self.target(view) for view in batch.views]
        return Output(self.loss(projections, targets), projections[0][:, 0])

    def loss(self, projections: list[Tensor], targets: list[Tensor]) -> Tensor:
        whole = byol_loss([self.whole_predictor(each[:, 0]) for each in projections], [each[:, 0] for each in targets])
        predictions = [on_vectors(self.aligned_predictor, each[:, 1:]) for each in projections]
        return byol_loss(predictions, [each[:, 1:] for each in targets]).lerp(whole, self.config.global_weight)

    def after_update(self, step: int) -> None:
        momentum_update(self.target, self.online, self.momentum, buffers=self.config.averaged_norm)

    def pictures(self, batch: Batch) -> list[Tensor]:
        return self.online.pictures(batch.views[0])
