"""MoCo's shuffled batch norm.

If a query and its key were normalised with the same batch-mates, the statistics would give the pair away.
So statistics are taken in groups, one or more to a device, and the keys are dealt into other groups.
Synchronising the statistics instead would leave nothing for the shuffle to change.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...common.collectives import gather, own_rows, ranks
from ...common.devices import to_device
from ...common.errors import UserError
from ...models.backbone import momentum_copy
from ...models.norms import GroupedBatchNorm
from ...models.surgery import replace_layers
from ...pipelines.batch import Batch


def group_batch_norms(network: nn.Module, groups: int, batch_size: int) -> None:
    """`groups` counts over the global batch. Each rank, and each chunk of a backbone's input, is at least one."""
    if batch_size < 2 * groups:
        raise UserError(
            f"A batch of {batch_size} is too small for {groups} batch-norm groups. Lower --method.norm_groups."
        )
    if groups > ranks():
        replace_layers(network, _BatchNorm, partial(GroupedBatchNorm, groups=groups, batch_size=batch_size))


def key_encoder_for[Network: nn.Module](query_encoder: Network) -> Network:
    """An EMA copy. It only ever normalises by its groups, so it spends no launches on running statistics."""
    key_encoder = momentum_copy(query_encoder)
    for layer in key_encoder.modules():
        if isinstance(layer, GroupedBatchNorm):
            layer.track_running_stats = False
    return key_encoder


class Shuffle(nn.Module):
    """An order of the global batch that all ranks agree on. `draw` makes each step's."""

    places: Tensor  # this rank's rows of the order, and of its inverse

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.register_buffer("places", own_rows(torch.arange(batch_size)).repeat(2, 1), persistent=False)

    def draw(self, batch: Batch) -> None:
        order = torch.randperm(len(batch) * ranks(), generator=batch.shared_generator())
        self.places.copy_(to_device(torch.stack([own_rows(order), own_rows(order.argsort())]), self.places.device))

    def forward(self, encode: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """encode(images), computed in the shuffled order."""
        dealt, restored = self.places
        mixed = gather(images.movedim(1, -1)).index_select(0, dealt).movedim(-1, 1)  # stays channels-last
        return gather(encode(mixed)).index_select(0, restored)
