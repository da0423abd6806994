"""LEWEL-M (Huang et al. 2022): MoCo v2 on the global embedding and on embeddings aligned across views."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ..common.collectives import own_rows
from ..common.devices import to_device
from ..common.settings import Share
from ..models.backbone import Backbone
from ..models.heads import mlp
from ..pipelines.batch import Batch
from .base import Method, Output, Setup
from .moco import MoCo, describe_negatives
from .ops import Queue, momentum_update, queue_infonce, unit
from .parts.alignment import AlignedEncoder, AlignedHead, AlignmentConfig
from .parts.shuffled_norm import Shuffle, group_batch_norms, key_encoder_for


class LewelM(Method):
    class Config(AlignmentConfig):
        width: PositiveInt = 128
        """The width of the embedding that the loss sees."""
        temperature: PositiveFloat = 0.2
        """The softmax temperature of the loss."""
        momentum: Share = 0.999
        """The EMA momentum of the key encoder."""
        queue: PositiveInt = 65536
        """The number of keys kept as negatives. It is cut to a quarter of the data set."""
        norm_groups: PositiveInt = 8
        """The groups in which batch norm takes its statistics, over the global batch."""

    capturable = True
    shares_batch_norm = False
    remedy = MoCo.remedy
    queued_slots: Tensor  # of each image's aligned keys, the one that goes into the queue

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        widths = backbone.width, backbone.width, config.width
        self.head = AlignedHead(config, backbone.width, lambda: mlp(*widths, norm=False, bias=True, last_bias=True))
        group_batch_norms(self, config.norm_groups, setup.batch_size)
        self.shuffle = Shuffle(setup.batch_size)
        self.key_encoder = key_encoder_for(self.query_encoder)
        self.whole_queue = Queue(setup.queue_length(config.queue), config.width)
        self.aligned_queue = Queue(setup.queue_length(config.queue), config.width)
        self.register_buffer("queued_slots", own_rows(torch.ones(setup.batch_size, dtype=torch.long)), persistent=False)

    @property
    def query_encoder(self) -> AlignedEncoder:
        return AlignedEncoder(self.backbone, self.head)

    def draw(self, batch: Batch) -> None:
        self.shuffle.draw(batch)
        slots = self.config.width // self.config.groups
        drawn = torch.randint(1, 1 + slots, (self.setup.batch_size,), generator=batch.shared_generator())
        self.queued_slots.copy_(to_device(own_rows(drawn), self.queued_slots.device))

    def phase(self, step: int) -> int:
        return self.whole_queue.filled

    def forward(self, batch: Batch) -> Output:
        first, second = batch.views
        queries = self.query_encoder(first)
        temperature = self.config.temperature
        with torch.no_grad():
            keys = unit(self.shuffle(self.key_encoder, second))
        whole = queue_infonce(queries[:, 0], keys[:, 0], self.whole_queue.keys, temperature)
        aligned = queue_infonce(
            queries[:, 1:].flatten(0, 1), keys[:, 1:].flatten(0, 1), self.aligned_queue.keys, temperature
        )

        self.whole_queue.push(keys[:, 0])
        self.aligned_queue.push(keys.take_along_dim(self.queued_slots[:, None, None], 1)[:, 0])
        return Output(
            aligned.lerp(whole, self.config.global_weight), queries[:, 0], settling=not self.whole_queue.is_full
        )

    def after_update(self, step: int) -> None:
        momentum_update(self.key_encoder, self.query_encoder, self.config.momentum)

    def pictures(self, batch: Batch) -> list[Tensor]:
        return self.query_encoder.pictures(batch.views[0])

    def describe(self) -> str:
        return describe_negatives(len(self.whole_queue.slots), self.config.queue)
