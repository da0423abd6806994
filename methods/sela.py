"""SeLa (Asano et al. 2020): alternate between classifying and relabelling into classes of equal size."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..common.collectives import rank
from ..common.progress import say
from ..models.backbone import Backbone
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import balanced_labels, full_precision
from .ops.tiled import LazyLogits
from .parts.labelling import PseudoLabels


class SeLa(Method):
    class Config(MethodConfig):
        clusters: PositiveInt = 3000
        """The number of clusters."""
        heads: PositiveInt = 10
        """The number of independent clusterings, each with its own head."""
        sharpness: PositiveFloat = 25.0
        """How hard the assignment to clusters is (lambda)."""
        relabellings: PositiveInt = 100
        """How often the data set is labelled anew."""
        spacing: PositiveFloat = 2.0
        """The power that the times of relabelling follow: 1 is even, and 2 crowds them early."""
        tolerance: PositiveFloat = 0.1
        """Sinkhorn stops once its scales change by less than this in all."""
        most_iterations: PositiveInt = 1000
        """The most iterations of Sinkhorn in a relabelling."""

    capturable = True
    view_count = 1

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.heads = nn.Linear(backbone.width, config.heads * config.clusters)
        self.labels = PseudoLabels(setup.samples, config.clusters, config.heads)

    def relabelling_steps(self) -> set[int]:
        span = self.setup.steps - self.setup.first_step + 1.01 * self.setup.steps_per_epoch
        count = self.config.relabellings
        return {int(span * (number / max(count - 1, 1)) ** self.config.spacing) for number in range(count)}

    def before_step(self, step: int) -> None:
        if step - self.setup.first_step in self.relabelling_steps():
            self.relabel(self.encode_all(lambda batch: self.backbone(batch.stacks[0]), step, augmented=True))

    @torch.no_grad()
    @full_precision
    def relabel(self, features: Tensor) -> None:
        config = self.config
        weights = self.heads.weight.to(features.device).chunk(config.heads)
        biases = self.heads.bias.to(features.device).chunk(config.heads)
        found = [
            balanced_labels(LazyLogits(features, *head), config.sharpness, config.tolerance, config.most_iterations)
            for head in zip(weights, biases, strict=True)
        ]
        self.labels.replace([each.labels for each in found])
        if rank() == 0 and not all(each.converged for each in found):
            say(f"Relabelling stopped at {config.most_iterations} iterations, so the classes are less balanced.")

    def sweep_bytes(self) -> int:
        return 4 * self.setup.samples * (self.backbone.width + self.config.clusters)

    def forward(self, batch: Batch) -> Output:
        logits = self.heads(self.backbone(batch.stacks[0])).view(-1, self.config.clusters)
        return Output(F.cross_entropy(logits, self.labels.table[batch.ids].flatten()), metrics=self.labels.metrics)

    def clusters(self, final: bool) -> Tensor:
        return self.labels.table[:, 0]
