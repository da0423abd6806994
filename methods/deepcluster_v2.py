"""DeepCluster-v2 (Caron et al. 2020): spherical k-means on last epoch's embeddings gives targets and prototypes."""

import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ..common.collectives import from_first_rank
from ..models.backbone import Backbone
from ..models.heads import mlp
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import gather, kmeans, log_partition, unit
from .ops.kmeans import Clusters
from .parts.labelling import PseudoLabels, step_generator

BANKS = 2  # one for each global view


class DeepClusterV2(Method):
    class Config(MethodConfig):
        clusters: PositiveInt = 3000
        """The number of clusters."""
        heads: PositiveInt = 3
        """The number of independent clusterings, each with its own head."""
        temperature: PositiveFloat = 0.1
        """The softmax temperature of the loss."""
        iterations: PositiveInt = 10
        """The iterations of k-means."""
        hidden: PositiveInt = 2048
        """The width of the head's hidden layers."""
        width: PositiveInt = 128
        """The width of the embedding that the loss sees."""

    capturable = True
    view_count = None
    banks: Tensor
    prototypes: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.head = mlp(backbone.width, config.hidden, config.width, bias=True, last_bias=True)
        self.labels = PseudoLabels(setup.samples, config.clusters, config.heads)
        self.register_buffer("banks", torch.zeros(setup.samples, BANKS, config.width))
        self.register_buffer("prototypes", torch.zeros(config.heads, config.clusters, config.width))

    def embed(self, batch: Batch) -> Tensor:
        """(images, views, width)."""
        embeddings = unit(self.head(self.backbone(batch.stacks)))
        return embeddings.unflatten(0, (-1, len(batch))).transpose(0, 1)

    def before_step(self, step: int) -> None:
        if step == self.setup.first_step:  # the steps keep the banks fresh from here on, and no row is ever empty
            self.banks.copy_(self.encode_all(lambda batch: self.embed(batch)[:, :BANKS], step, augmented=True))
        if self.setup.starts_epoch(step):
            generator = step_generator(step)
            found = [self._cluster(head, generator) for head in range(self.config.heads)]
            self.labels.replace([each.labels for each in found])
            self.prototypes.copy_(from_first_rank(torch.stack([each.centres for each in found])))

    def _cluster(self, head: int, generator: torch.Generator) -> Clusters:
        bank = self.banks[:, head % BANKS].contiguous()
        return kmeans(bank, self.config.clusters, self.config.iterations, generator, spherical=True)

    def sweep_bytes(self) -> int:
        return self.banks.nbytes

    def forward(self, batch: Batch) -> Output:
        embeddings = self.embed(batch)
        anchors = embeddings / self.config.temperature
        losses = [
            log_partition(anchors.flatten(0, 1), prototypes).mean() - (anchors * prototypes[labels, None]).sum(2).mean()
            for prototypes, labels in zip(self.prototypes, self.labels.table[batch.ids].T, strict=True)
        ]
        ids = gather(batch.ids)
        latest = gather(embeddings[:, :BANKS].detach())
        self.banks.index_copy_(0, ids, torch.where(latest.isfinite().all(), latest, self.banks[ids]))
        return Output(
            torch.stack(losses).mean(), embeddings[:, 0], math.log(self.config.clusters), metrics=self.labels.metrics
        )

    def clusters(self, final: bool) -> Tensor:
        return self.labels.table[:, 0]
