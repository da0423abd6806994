"""GraphCL (You et al. 2020): a graph is drawn to its edited copy, and away from those of the other graphs."""

import math

from pydantic import PositiveFloat

from ..common.collectives import rank
from ..models.backbone import Backbone
from ..models.heads import mlp, xavier
from ..pipelines.batch import Batch
from ..pipelines.graphs.graphs import Graphs
from .base import Method, MethodConfig, Output, Setup
from .ops import gather, log_partition, unit


class GraphCL(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 0.2
        """The softmax temperature of the loss."""

    domain = "graphs"
    remedy = "lower optimiser.lr"

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.head = xavier(mlp(*[backbone.width] * 3, norm=False, bias=True, last_bias=True))

    def forward(self, batch: Batch[Graphs]) -> Output:
        plain, edited = (unit(self.head(self.backbone(view))) for view in batch.views)
        anchors = plain / self.config.temperature
        # As in the authors' code, the denominator leaves out the graph's own copy, so the loss can be negative.
        others = log_partition(anchors, gather(edited), own=rank() * len(batch))
        return Output((others - (anchors * edited).sum(1)).mean(), plain, math.log(self.setup.batch_size - 1) or None)
