"""MoCo v1 and v2 (He et al. 2020; Chen et al. 2020): a momentum encoder, and a queue of its keys as negatives."""

import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from ..common.settings import Share
from ..models.backbone import Backbone
from ..models.heads import mlp
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import Queue, momentum_update, queue_infonce, unit
from .parts.shuffled_norm import Shuffle, group_batch_norms, key_encoder_for


class MoCo(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 0.2
        """The softmax temperature of the loss."""
        momentum: Share = 0.999
        """The EMA momentum of the key encoder."""
        queue: PositiveInt = 65536
        """The number of keys kept as negatives. It is cut to a quarter of the data set."""
        width: PositiveInt = 128
        """The width of the embedding that the loss sees."""
        hidden_layer: bool = True
        """Give the head a hidden layer, as v2 does."""
        symmetric: bool = False
        """Use each view as the query in turn."""
        norm_groups: PositiveInt = 8
        """The groups in which batch norm takes its statistics, over the global batch."""

    capturable = True
    shares_batch_norm = False
    remedy = "raise method.momentum or method.norm_groups, or lower optimiser.lr"

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        hidden = [backbone.width] * config.hidden_layer
        self.head = mlp(backbone.width, *hidden, config.width, norm=False, bias=True, last_bias=True)
        group_batch_norms(self, config.norm_groups, setup.batch_size)
        self.shuffle = Shuffle(setup.batch_size)
        self.key_encoder = key_encoder_for(self.query_encoder)
        self.queue = Queue(setup.queue_length(config.queue), config.width)

    @property
    def query_encoder(self) -> nn.Module:
        return nn.Sequential(self.backbone, self.head)

    def draw(self, batch: Batch) -> None:
        self.shuffle.draw(batch)

    def phase(self, step: int) -> int:
        return self.queue.filled

    def forward(self, batch: Batch) -> Output:
        first, second = batch.views
        pairs = [(first, second), (second, first)] if self.config.symmetric else [(first, second)]
        queries = [self.query_encoder(view) for view, _ in pairs]
        with torch.no_grad():
            keys = [unit(self.shuffle(self.key_encoder, view)) for _, view in pairs]

        loss = len(pairs) * queue_infonce(torch.cat(queries), torch.cat(keys), self.queue.keys, self.config.temperature)
        chance = len(pairs) * math.log(1 + len(self.queue.slots))
        filling = not self.queue.is_full
        for each in keys:
            self.queue.push(each)
        return Output(loss, queries[0], chance, settling=filling)

    def after_update(self, step: int) -> None:
        momentum_update(self.key_encoder, self.query_encoder, self.config.momentum)

    def describe(self) -> str:
        return describe_negatives(len(self.queue.slots), self.config.queue)


def describe_negatives(length: int, wanted: int) -> str:
    cut = f" (cut from {wanted:,} to a quarter of the data set)" if length < wanted else ""
    return f"{length:,} negatives in the queue{cut}"
