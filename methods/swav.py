"""SwAV (Caron et al. 2020): every crop predicts the balanced cluster codes of the other global crops."""

import math
from collections.abc import Hashable

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..common.collectives import rank, ranks
from ..common.errors import UserError
from ..models.backbone import Backbone
from ..models.heads import mlp
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import Queue, full_precision, sinkhorn, swapped_loss, unit


class SwAV(Method):
    class Config(MethodConfig):
        prototypes: PositiveInt = 3000
        """The number of prototypes."""
        temperature: PositiveFloat = 0.1
        """The softmax temperature of the loss."""
        epsilon: PositiveFloat = 0.05
        """Sinkhorn's temperature. A lower one gives harder codes."""
        iterations: PositiveInt = 3
        """The iterations of Sinkhorn."""
        global_views: PositiveInt = 2
        """How many of the first views give codes."""
        hidden: PositiveInt = 2048
        """The width of the head's hidden layers."""
        width: PositiveInt = 128
        """The width of the embedding that the loss sees."""
        queue: NonNegativeInt = 0
        """The past embeddings that join the balancing, for each global view. It is rounded down to whole batches."""
        queue_from_epoch: NonNegativeFloat = 15
        """The epoch at which the queue starts."""
        frozen_epochs: NonNegativeFloat = 1
        """The first epochs, in which the prototypes stay as they are."""

    capturable = True
    view_count = None
    remedy = "lower method.epsilon to 0.03, start the queue later, or raise method.frozen_epochs"

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        if config.global_views > sum(setup.views):
            raise UserError(
                f"method.global_views is {config.global_views}, but the recipe has {sum(setup.views)} views."
            )
        self.head = mlp(backbone.width, config.hidden, config.width, bias=True, last_bias=True)
        self.prototypes = nn.Parameter(unit(torch.randn(config.prototypes, config.width)))
        self.queue_length = setup.queue_length(config.queue) // setup.batch_size * setup.batch_size
        queues = [Queue(self.queue_length, config.width) for _ in range(config.global_views * bool(self.queue_length))]
        self.queues = nn.ModuleList(queues)
        self.queueing = False

    def before_step(self, step: int) -> None:
        self.queueing = bool(self.queues) and step >= self.config.queue_from_epoch * self.setup.steps_per_epoch
        with torch.no_grad():
            self.prototypes.copy_(unit(self.prototypes))

    def phase(self, step: int) -> Hashable:
        return self._is_frozen(step), self.queueing, *(queue.filled for queue in self.queues)

    def _is_frozen(self, step: int) -> bool:
        return step < self.config.frozen_epochs * self.setup.steps_per_epoch

    def forward(self, batch: Batch) -> Output:
        embeddings = self.head(self.backbone(batch.stacks))
        return self.loss(embeddings.unflatten(0, (-1, len(batch))))

    @full_precision
    def loss(self, embeddings: Tensor) -> Output:
        """From (views, images, width) embeddings."""
        embeddings = unit(embeddings)
        scores = embeddings @ self.prototypes.T
        codes = torch.stack(
            [self.codes(view, embeddings[view], scores[view]) for view in range(self.config.global_views)]
        )
        loss = swapped_loss(scores, codes, self.config.temperature)
        return Output(loss, embeddings[0], math.log(self.config.prototypes), scores[0])

    @torch.no_grad()
    def codes(self, view: int, embeddings: Tensor, scores: Tensor) -> Tensor:
        if self.queueing:
            queue = self.queues[view]
            assert isinstance(queue, Queue)
            if queue.is_full:  # each rank scores its share of the rows
                scores = torch.cat([scores, queue.keys[rank() :: ranks()] @ self.prototypes.T])
            queue.push(embeddings)
        return sinkhorn(scores, self.config.epsilon, self.config.iterations, rows=len(embeddings))

    def before_update(self, step: int) -> None:
        if self._is_frozen(step):
            self.prototypes.grad = None

    def describe(self) -> str:
        samples = self.setup.batch_size + self.queue_length
        return f"{self.config.prototypes:,} prototypes, balanced over {samples:,} samples"
