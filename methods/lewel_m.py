"""LEWEL-M (Huang et al. 2022): MoCo v2 on the global embedding and on embeddings aligned across views."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ..common.collectives import own_rows
from ..common.devices import to_device
from ..common.settings import Share
from ..models.backbone import Backbone, momentum_copy
from ..models.heads import mlp
from ..pipelines.batch import Batch
from .base import Method, Output, Setup
from .moco import MoCo, describe_negatives
from .ops import Queue, momentum_update, queue_infonce, unit
from .parts.alignment import AlignedEncoder, AlignedHead, AlignmentConfig
from .parts.shuffled_norm import encode_shuffled, group_batch_norms


class LewelM(Method):
    class Config(AlignmentConfig):
        width: PositiveInt = 128
        temperature: PositiveFloat = 0.2
        momentum: Share = 0.999
        queue: PositiveInt = 65536
        norm_groups: PositiveInt = 8

    shares_batch_norm = False
    remedy = MoCo.remedy

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        widths = backbone.width, backbone.width, config.width
        self.head = AlignedHead(config, backbone.width, lambda: mlp(*widths, norm=False, bias=True, last_bias=True))
        group_batch_norms(self, config.norm_groups, setup.batch_size)
        self.key_encoder = momentum_copy(self.query_encoder)
        self.whole_queue, self.aligned_queue = (Queue(setup.queue_length(config.queue), config.width) for _ in range(2))

    @property
    def query_encoder(self) -> AlignedEncoder:
        return AlignedEncoder(self.backbone, self.head)

    def forward(self, batch: Batch) -> Output:
        first, second = batch.views
        queries, temperature = self.query_encoder(first), self.config.temperature
        with torch.no_grad():
            keys = unit(encode_shuffled(self.key_encoder, second, batch))
        whole = queue_infonce(queries[:, 0], keys[:, 0], self.whole_queue.keys, temperature)
        aligned = queue_infonce(
            queries[:, 1:].flatten(0, 1), keys[:, 1:].flatten(0, 1), self.aligned_queue.keys, temperature
        )

        slots = own_rows(torch.randint(1, keys.shape[1], (self.setup.batch_size,), generator=batch.shared_generator()))
        self.whole_queue.push(keys[:, 0])
        self.aligned_queue.push(keys.take_along_dim(to_device(slots, keys.device)[:, None, None], 1)[:, 0])
        return Output(
            aligned.lerp(whole, self.config.global_weight), queries[:, 0], settling=not self.whole_queue.is_full
        )

    def after_update(self, step: int) -> None:
        momentum_update(self.key_encoder, self.query_encoder, self.config.momentum)

    def pictures(self, batch: Batch) -> list[Tensor]:
        return self.query_encoder.pictures(batch.views[0])

    def describe(self) -> str:
        return describe_negatives(len(self.whole_queue.slots), self.config.queue)
