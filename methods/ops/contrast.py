"""InfoNCE against a batch, a queue or a bank. Memory grows with their rows, and not with the logit matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...common.collectives import gather, rank, ranks
from ...common.devices import uses_triton
from .backend import backend_for
from .precision import full_precision, unit
from .tiled import Ids, mutual_gradient, mutual_sums

LOWEST_UNSHIFTED_TEMPERATURE = 0.025  # from here up, exp(±2 / temperature) stays well within float32


class _LogPartition(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, own: int | None) -> Tensor:
        log_sums, mean_keys = backend_for(queries).attend(queries, keys, own)
        # The queries' gradient is complete already, so a queue may be overwritten before backward.
        ctx.save_for_backward(mean_keys, *((queries, keys, log_sums) if ctx.needs_input_grad[1] else ()))
        ctx.own = own
        return log_sums

    @staticmethod
    @once_differentiable
    @full_precision
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        mean_keys, *for_keys = ctx.saved_tensors
        key_gradient = None
        if for_keys:
            queries, keys, log_sums = for_keys
            key_gradient = backend_for(keys).key_gradient(queries, keys, ctx.own, log_sums, upstream.contiguous())
        return upstream[:, None] * mean_keys, key_gradient, None


@full_precision
def log_partition(queries: Tensor, keys: Tensor, own: int | None = None) -> Tensor:
    """log Σ_j exp(queries[i] · keys[j]) for each i. With `own`, query i leaves out key own + i."""
    if queries.ndim != 2 or queries.shape[1:] != keys.shape[1:]:
        raise ValueError(f"Queries {tuple(queries.shape)} and keys {tuple(keys.shape)} must be rows of one width.")
    return _LogPartition.apply(queries.contiguous(), keys.to(queries.dtype).contiguous(), own)


class _MutualLogPartition(torch.autograd.Function):
    """For each row, log Σ exp of its products with the others. The matrix is symmetric, so half of it is made."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        sums, kept = mutual_sums(rows)
        ctx.save_for_backward(rows, sums, *kept)
        return sums.log()

    @staticmethod
    @once_differentiable
    @full_precision
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        rows, sums, *kept = ctx.saved_tensors
        return mutual_gradient(rows, kept, upstream / sums)


@full_precision
def nt_xent(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """SimCLR's loss: each of the 2B views picks its twin from the other 2B − 1, over all ranks."""
    views = unit(torch.cat([first, second]))
    anchors = views / temperature
    positives = (anchors * views.roll(len(first), 0)).sum(1)
    is_tiled = views.device.type == "cpu" and not uses_triton(views.device)
    if is_tiled and ranks() == 1 and temperature >= LOWEST_UNSHIFTED_TEMPERATURE:
        log_sums = _MutualLogPartition.apply(views * temperature**-0.5)
    else:
        log_sums = log_partition(anchors, gather(views), own=rank() * len(views))
    return (log_sums - positives).mean()


def batch_infonce(queries: Tensor, keys: Tensor, temperature: float, negatives: Tensor | None = None) -> Tensor:
    """Query i picks key i from the keys and further `negatives` of all ranks. Both sides get gradients."""
    anchors = unit(queries) / temperature
    keys = unit(keys)
    candidates = keys if negatives is None else torch.cat([keys, unit(negatives)])
    return (log_partition(anchors, gather(candidates)) - (anchors * keys).sum(1)).mean()


class _QueueInfoNCE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, negatives: Tensor, temperature: float, ids: Ids) -> Tensor:
        # The gradient is complete already, so the queue may be overwritten before backward.
        loss, ctx.gradient = backend_for(queries).queue_loss(queries, keys, negatives, temperature, ids)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        return upstream * ctx.gradient, None, None, None, None


@full_precision
def queue_infonce(queries: Tensor, keys: Tensor, negatives: Tensor, temperature: float, ids: Ids = None) -> Tensor:
    """MoCo's loss: query i picks key i from among the unit rows of `negatives`. Only queries get gradients.

    With `ids`, those of the queries and of the negatives, a query leaves out the negatives that have its own.
    """
    if queries.ndim != 2 or keys.shape != queries.shape or negatives.shape[1:] != queries.shape[1:]:
        raise ValueError("Each query needs one key, and queries, keys and negatives must be rows of one width.")
    others = (rows.detach().to(queries.dtype).contiguous() for rows in (keys, negatives))
    return _QueueInfoNCE.apply(queries.contiguous(), *others, temperature, ids)
