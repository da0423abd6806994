"""MoCo's end-to-end baseline: no queue and no momentum. Both encoders learn, and the batch gives the negatives."""

import copy
import math

from pydantic import PositiveFloat, PositiveInt
from torch import nn

from ..models.backbone import Backbone
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import batch_infonce
from .parts.shuffled_norm import Shuffle, group_batch_norms


class EndToEnd(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 0.07
        """The softmax temperature of the loss."""
        width: PositiveInt = 128
        """The width of the embedding that the loss sees."""
        norm_groups: PositiveInt = 8
        """The groups in which batch norm takes its statistics, over the global batch."""

    capturable = True
    shares_batch_norm = False

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.head = nn.Linear(backbone.width, config.width)
        group_batch_norms(self, config.norm_groups, setup.batch_size)
        self.shuffle = Shuffle(setup.batch_size)
        self.key_encoder = copy.deepcopy(nn.Sequential(backbone, self.head))

    def draw(self, batch: Batch) -> None:
        self.shuffle.draw(batch)

    def forward(self, batch: Batch) -> Output:
        first, second = batch.views
        queries = self.head(self.backbone(first))
        keys = self.shuffle(self.key_encoder, second)
        return Output(batch_infonce(queries, keys, self.config.temperature), queries, math.log(self.setup.batch_size))

    def describe(self) -> str:
        return f"{self.setup.batch_size - 1:,} negatives for each query"
