"""DeepCluster (Caron et al. 2018): each epoch, cluster the features, then learn to predict the clusters."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ..models.backbone import Backbone
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Part, Setup
from .ops import kmeans, whiten
from .parts.labelling import PseudoLabels, step_generator


class DeepCluster(Method):
    class Config(MethodConfig):
        clusters: PositiveInt = 10000
        """The number of clusters."""
        components: PositiveInt = 256
        """The principal components that are whitened and clustered."""
        iterations: PositiveInt = 20
        """The iterations of k-means."""

    capturable = True
    view_count = 1
    balance: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.classifier = nn.Linear(backbone.width, config.clusters)
        self.labels = PseudoLabels(setup.samples, config.clusters)
        self.register_buffer("balance", torch.ones(config.clusters))

    def before_step(self, step: int) -> None:
        if not self.setup.starts_epoch(step):
            return
        config = self.config
        generator = step_generator(step)
        features = self.encode_all(lambda batch: self.backbone(batch.stacks[0]), step, augmented=False)
        whitened = whiten(features, config.components)
        self.labels.replace([kmeans(whitened, config.clusters, config.iterations, generator).labels])
        # Weighting the loss equals, in expectation, drawing the same number of images from each cluster.
        sizes = self.labels.table[:, 0].bincount(minlength=config.clusters).double()
        self.balance.copy_(len(features) / (sizes.count_nonzero() * sizes.clamp_min(1)))
        with torch.no_grad():  # cluster ids mean nothing across epochs
            self.classifier.weight.copy_(0.01 * torch.randn(self.classifier.weight.shape, generator=generator))
            self.classifier.bias.zero_()

    def sweep_bytes(self) -> int:
        return 4 * self.setup.samples * (self.backbone.width + self.config.components)

    def restarted(self, step: int) -> Iterable[nn.Parameter]:
        return self.classifier.parameters() if self.setup.starts_epoch(step) else ()

    def optimiser_settings(self) -> dict[Part, dict[str, float]]:
        return {self.classifier: {"momentum": 1e-12}}  # none; fused SGD refuses a buffer together with exactly 0

    def forward(self, batch: Batch) -> Output:
        logits = self.classifier(self.backbone(batch.stacks[0]))
        labels = self.labels.table[batch.ids, 0]
        loss = (self.balance[labels] * F.cross_entropy(logits, labels, reduction="none")).mean()
        return Output(loss, metrics=self.labels.metrics)

    def clusters(self, final: bool) -> Tensor:
        return self.labels.table[:, 0]
