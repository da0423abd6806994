"""Batch norm over other sets of samples than one device's batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..common.collectives import all_sum_
from .surgery import replace_layers

COPIES_COST_MORE_THAN_CALLS = {"cpu"}


def batch_norms(network: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]


def running_statistics(network: nn.Module) -> list[Tensor]:
    buffers = ((layer.running_mean, layer.running_var) for layer in batch_norms(network))
    return [buffer for pair in buffers for buffer in pair if buffer is not None]


def freeze_batch_norms(network: nn.Module) -> None:
    """Normalise by the running statistics, and keep them, until the next `train()`."""
    for layer in batch_norms(network):
        layer.eval()


@contextmanager
def restoring(buffers: list[Tensor]) -> Iterator[None]:
    """Whatever the block does to these buffers is undone."""
    before = list(torch._foreach_mul(buffers, 1)) if buffers else []  # a copy, in one launch
    try:
        yield
    finally:
        if buffers:
            torch._foreach_copy_(buffers, before)


class _ReplacedBatchNorm(_BatchNorm):
    """Takes the place of a layer and shares its parameters and statistics, under the same names."""

    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__(layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "training"):
            setattr(self, name, getattr(layer, name))
        # timm fuses dropout and an activation into some of its norm layers.
        self.drop = getattr(layer, "drop", nn.Identity())
        self.act = getattr(layer, "act", nn.Identity())

    def forward(self, values: Tensor) -> Tensor:
        if self.training or self.running_mean is None:
            values = self.normalise(values)
        else:
            values = F.batch_norm(values, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return self.act(self.drop(values))

    def normalise(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def track(self, mean: Tensor, unbiased_variance: Tensor) -> None:
        self.num_batches_tracked += 1
        weight = 0.1 if self.momentum is None else self.momentum
        torch._foreach_lerp_([self.running_mean, self.running_var], [mean, unbiased_variance], weight)


def _side_by_side(values: Tensor, groups: int) -> Tensor:
    """A view of (samples, channels, …) as (samples of a group, …, groups, channels)."""
    return values.unflatten(0, (groups, -1)).movedim((0, 2), (-2, -1))


class _FromRows(torch.autograd.Function):
    """Back to the layout of `like`, in a new tensor. On a view, an in-place ReLU would cost several more copies."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, like: Tensor, groups: int) -> Tensor:
        ctx.groups = groups
        output = torch.empty_like(like)
        target = _side_by_side(output, groups)
        target.copy_(rows.view(target.shape))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _side_by_side(upstream, ctx.groups).reshape(-1, ctx.groups * upstream.shape[1]), None, None


class GroupedBatchNorm(_ReplacedBatchNorm):
    """Normalises runs of neighbouring samples on their own, as `groups` devices that share `batch_size` would."""

    def __init__(self, layer: _BatchNorm, groups: int, batch_size: int) -> None:
        super().__init__(layer)
        self.groups = groups
        self.batch_size = batch_size

    def normalise(self, values: Tensor) -> Tensor:
        wanted = max(len(values) * self.groups // self.batch_size, 1)
        size = -(-len(values) // wanted)
        groups, left_over = divmod(len(values), size)
        if not left_over:
            return self._normalise_groups(values, groups, self.track_running_stats)
        whole, last = values.split([groups * size, left_over])
        parts = [
            self._normalise_groups(whole, groups, self.track_running_stats),
            self._normalise_groups(last, 1, False),
        ]
        return torch.cat(parts)

    def _normalise_groups(self, values: Tensor, groups: int, tracked: bool) -> Tensor:
        statistics = self.running_mean.new_zeros(2, groups, self.num_features) if tracked else None
        normalise = self._one_by_one if values.device.type in COPIES_COST_MORE_THAN_CALLS else self._in_one_call
        normalised = normalise(values, groups, statistics)
        if statistics is not None:
            self.track(*statistics.mean(1))
        return normalised

    def _one_by_one(self, values: Tensor, groups: int, statistics: Tensor | None) -> Tensor:
        parts = []
        for group, part in enumerate(values.chunk(groups)):
            mean, variance = (None, None) if statistics is None else statistics[:, group].unbind()
            parts.append(F.batch_norm(part, mean, variance, self.weight, self.bias, True, 1.0, self.eps))
        return torch.cat(parts)

    def _in_one_call(self, values: Tensor, groups: int, statistics: Tensor | None) -> Tensor:
        """Each group gets channels of its own, which takes a copy each way."""
        rows = _side_by_side(values, groups).reshape(-1, groups * self.num_features)
        weight, bias = (None if each is None else each.repeat(groups) for each in (self.weight, self.bias))
        means, variances = (None, None) if statistics is None else statistics.flatten(1).unbind()
        normalised = F.batch_norm(rows, means, variances, weight, bias, True, 1.0, self.eps)
        return _FromRows.apply(normalised, values.detach(), groups)


def _across_samples(values: Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


def _per_channel(vector: Tensor, values: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (values.ndim - 2))


def _global_moments(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, biased variance and count over all ranks, which may hold different numbers of samples."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    variance, mean = (each.double() for each in torch.var_mean(wide, _across_samples(values), correction=0))
    own_count = values.numel() // values.shape[1]
    # Float64 lets the mean's square be added and taken away again without loss.
    count, total, squares = all_sum_(own_count * torch.stack([torch.ones_like(mean), mean, variance + mean * mean]))
    mean = total / count
    variance = (squares / count - mean * mean).clamp_min(0)
    return mean.to(wide.dtype), variance.to(wide.dtype), count.to(wide.dtype)


class _NormaliseGlobally(torch.autograd.Function):
    """Like torch's own kernel, it keeps only its input for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, scale: Tensor, count: Tensor
    ) -> Tensor:
        ctx.save_for_backward(values, weight, mean, scale, count)
        centred = values - _per_channel(mean, values)
        return torch.addcmul(_per_channel(bias, values), centred, _per_channel(weight * scale, values)).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        values, weight, mean, scale, count = ctx.saved_tensors
        standardised = (values - _per_channel(mean, values)) * _per_channel(scale, values)
        bias_gradient = upstream.sum(_across_samples(values), dtype=mean.dtype)
        weight_gradient = (upstream * standardised).sum(_across_samples(values))
        # Each rank returns its own share of the parameters' gradients, which DDP then averages.
        shift, slope = all_sum_(torch.stack([bias_gradient, weight_gradient])) / count
        centred = upstream - torch.addcmul(_per_channel(shift, values), standardised, _per_channel(slope, values))
        gradient = (centred * _per_channel(weight * scale, values)).to(values.dtype)
        return gradient, weight_gradient, bias_gradient, None, None, None


class SyncBatchNorm(_ReplacedBatchNorm):
    """Statistics over all ranks, on any device, with one all-reduce each way.

    torch's own layer does not run on the CPU, and on CUDA indexes with a mask, which breaks a compiled graph and
    makes the host wait.
    """

    def normalise(self, values: Tensor) -> Tensor:
        mean, variance, count = _global_moments(values.detach())
        if self.track_running_stats:
            self.track(mean, variance * count / (count - 1))
        weight = torch.ones_like(mean) if self.weight is None else self.weight
        bias = torch.zeros_like(mean) if self.bias is None else self.bias
        return _NormaliseGlobally.apply(values, weight, bias, mean, torch.rsqrt(variance + self.eps), count)


def synchronise_batch_norms(network: nn.Module) -> None:
    replace_layers(network, _BatchNorm, SyncBatchNorm)
