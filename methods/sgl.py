"""SGL (Wu et al. 2021): LightGCN's ranking loss, and contrast between each node's vectors on two thinned graphs."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from ..common.collectives import ranks
from ..models.lightgcn import LightGCN
from ..pipelines.interactions.feed import Triples
from .base import Method, MethodConfig, Output
from .ops import log_partition, unit


class SGL(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 0.2
        """The softmax temperature of the loss."""
        contrast_weight: NonNegativeFloat = 0.1
        """The weight of the contrastive loss. With 0, the method is plain LightGCN."""
        decay: NonNegativeFloat = 1e-4
        """The weight of the L2 penalty on the batch's rows of the table."""

    domain = "interactions"
    remedy = "lower optimiser.lr"
    backbone: LightGCN

    def forward(self, batch: Triples) -> Output:
        users, liked, lacked = F.embedding(batch.nodes, self.backbone.pooled(None))
        ranking = F.softplus((users * (lacked - liked)).sum(1)).sum()
        loss = ranking + self.config.decay / 2 * F.embedding(batch.nodes, self.backbone.table).square().sum()
        if self.config.contrast_weight:
            first, second = (self.backbone.pooled(view) for view in batch.stacks)
            starts = (0, self.backbone.users)
            tables = unit(second).tensor_split([self.backbone.users])
            for (nodes, counts), start, table in zip(batch.distinct, starts, tables, strict=True):
                contrast = self.contrast(F.embedding(nodes, first), table, nodes - start)
                loss = loss + self.config.contrast_weight * (counts * contrast).sum()
        # The loss is a sum over the global batch, and DDP averages over the ranks.
        return Output(loss * ranks(), users, metrics={"ranking_loss": ranking / len(batch)})

    def contrast(self, vectors: Tensor, table: Tensor, own: Tensor) -> Tensor:
        """Each vector picks its `own` row out of all users, or all items."""
        anchors = unit(vectors) / self.config.temperature
        return log_partition(anchors, table) - (anchors * F.embedding(own, table)).sum(1)
