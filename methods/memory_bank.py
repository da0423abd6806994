"""Instance discrimination (Wu et al. 2018), MoCo's other baseline: each image picks its own row of a bank."""

import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..common.devices import to_device
from ..common.settings import Share
from ..models.backbone import Backbone
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import gather, log_partition, unit


class MemoryBank(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 0.07
        """The softmax temperature of the loss."""
        negatives: PositiveInt | None = 65536
        """The rows of the bank drawn in each step. Null takes them all."""
        momentum: Share = 0.5
        """The share of its old value that a row of the bank keeps."""
        width: PositiveInt = 128
        """The width of the embedding that the loss sees."""

    capturable = True
    view_count = 1
    bank: Tensor
    negatives: Tensor  # this step's rows of the bank

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.head = nn.Linear(backbone.width, config.width)
        reach = math.sqrt(3 / config.width)
        self.register_buffer("bank", torch.empty(setup.samples, config.width).uniform_(-reach, reach))
        self.drawn = config.negatives if config.negatives and config.negatives < setup.samples else None
        self.register_buffer("negatives", torch.zeros(self.drawn or 0, dtype=torch.long), persistent=False)

    def draw(self, batch: Batch) -> None:
        """One draw serves the whole batch. The expected loss is that of a draw per query, for one matrix product."""
        if self.drawn:
            rows = torch.randint(len(self.bank), (self.drawn,), generator=batch.shared_generator())
            self.negatives.copy_(to_device(rows, self.negatives.device))

    def forward(self, batch: Batch) -> Output:
        queries = unit(self.head(self.backbone(batch.stacks[0])))
        anchors = queries / self.config.temperature
        positives = (anchors * self.bank[batch.ids]).sum(1)
        if self.drawn:
            log_sums = torch.logaddexp(positives, log_partition(anchors, self.bank[self.negatives]))
        else:
            log_sums = log_partition(anchors, self.bank)
        self._remember(gather(batch.ids), gather(queries.detach()))
        return Output((log_sums - positives).mean(), queries)

    def _remember(self, ids: Tensor, queries: Tensor) -> None:
        old = self.bank[ids]
        self.bank.index_copy_(
            0, ids, torch.where(queries.isfinite().all(), unit(queries.lerp(old, self.config.momentum)), old)
        )

    def describe(self) -> str:
        return f"{self.drawn or len(self.bank) - 1:,} negatives from the bank"
