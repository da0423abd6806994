"""Collectives that do nothing in a single process, so that methods are written once."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _shared(values: Tensor) -> bool:
    """A tensor on the meta device, where a step's memory is estimated, has no values to exchange."""
    return ranks() > 1 and not values.is_meta


def own_rows(whole: Tensor) -> Tensor:
    """This rank's slice of something that has a row for each place in the global batch."""
    return whole.chunk(ranks())[rank()]


def all_sum_(values: Tensor) -> Tensor:
    if _shared(values):
        dist.all_reduce(values)
    return values


def all_max_(values: Tensor) -> Tensor:
    if _shared(values):
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        whole = rows.new_empty(ranks() * len(rows), *rows.shape[1:])
        if _shared(rows):
            dist.all_gather(list(whole.chunk(ranks())), rows.contiguous())
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every rank's loss depends on our rows. DDP's averaging then gives the global batch's gradient.
        return own_rows(all_sum_(gradient.clone(memory_format=torch.contiguous_format)))


def gather(rows: Tensor) -> Tensor:
    """The rows of all ranks, in rank order, with gradient. Each rank gives the same number."""
    return _Gather.apply(rows) if ranks() > 1 else rows


def gather_uneven(rows: Tensor) -> Tensor:
    """The same where ranks hold different numbers of rows. It waits for the device."""
    if ranks() == 1:
        return rows
    counts = gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
    return torch.cat([part[:count] for part, count in zip(gather(padded).chunk(ranks()), counts, strict=True)])


def from_first_rank(values: Tensor) -> Tensor:
    if ranks() > 1:
        values = values.contiguous()
        dist.broadcast(values, 0)
    return values
