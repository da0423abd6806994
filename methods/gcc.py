"""GCC (Qiu et al. 2020): two subgraphs walked from one node are a pair, among those walked from other nodes."""

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import nn

from ..common.settings import Share
from ..models.backbone import Backbone, momentum_copy
from ..pipelines.batch import Batch
from ..pipelines.graphs.graphs import Graphs
from .base import Method, MethodConfig, Output, Setup
from .moco import describe_negatives
from .ops import Queue, batch_infonce, momentum_update, queue_infonce


class GCC(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 0.07
        """The softmax temperature of the loss."""
        queue: NonNegativeInt = 16384
        """The number of keys kept as negatives. With 0, both views go through the trained encoder."""
        momentum: Share = 0.999
        """The EMA momentum of the key encoder."""

    domain = "walks"
    remedy = "lower optimiser.lr"

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        if config.queue:
            self.key_encoder = momentum_copy(backbone)
            for layer in self.key_encoder.modules():
                if isinstance(layer, nn.Dropout):
                    layer.p = 0.0
            self.queue = Queue(setup.queue_length(config.queue), backbone.width, with_ids=True)

    def forward(self, batch: Batch[Graphs]) -> Output:
        first, second = batch.views
        queries = self.backbone(first)
        if not self.config.queue:
            return Output(batch_infonce(queries, self.backbone(second), self.config.temperature), queries)
        with torch.no_grad():
            keys = self.key_encoder(second)
        # Well-connected nodes are drawn again and again, and their earlier keys are no negatives.
        loss = queue_infonce(queries, keys, self.queue.keys, self.config.temperature, (batch.ids, self.queue.ids))
        filling = not self.queue.is_full
        self.queue.push(keys, batch.ids)
        return Output(loss, queries, settling=filling)

    def after_update(self, step: int) -> None:
        if self.config.queue:
            momentum_update(self.key_encoder, self.backbone, self.config.momentum)

    def describe(self) -> str:
        return describe_negatives(len(self.queue.slots), self.config.queue) if self.config.queue else ""
