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


def encode_shuffled(encode: Callable[[Tensor], Tensor], images: Tensor, batch: Batch) -> Tensor:
    """encode(images), computed with the global batch in an order that all ranks agree on."""
    order = torch.randperm(len(images) * ranks(), generator=batch.shared_generator())
    dealt, restored = (to_device(own_rows(places), images.device) for places in (order, order.argsort()))
    mixed = gather(images.movedim(1, -1)).index_select(0, dealt).movedim(-1, 1)  # stays channels-last
    return gather(encode(mixed)).index_select(0, restored)
