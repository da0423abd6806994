"""Batch norm over other sets of samples than one device's batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..common.collectives import gather


class _StandIn(_BatchNorm):
    """Takes the place of a layer and shares its parameters and statistics, under the same names."""

    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__(layer.num_features, layer.eps, layer.momentum, layer.affine)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "training"):
            setattr(self, name, getattr(layer, name))
        # timm fuses dropout and an activation into some of its norm layers.
        self.drop, self.act = (getattr(layer, name, nn.Identity()) for name in ("drop", "act"))

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            values = F.batch_norm(values, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        else:
            values, mean, variance = self.normalise(values)
            with torch.no_grad():
                self.running_mean.lerp_(mean, self.momentum)
                self.running_var.lerp_(variance, self.momentum)
                self.num_batches_tracked += 1
        return self.act(self.drop(values))

    def normalise(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the mean and unbiased variance that the running statistics move towards."""
        raise NotImplementedError


class GroupedBatchNorm(_StandIn):
    """Normalises each of `groups` runs of neighbouring samples on its own, as that many devices would."""

    def __init__(self, layer: _BatchNorm, groups: int) -> None:
        super().__init__(layer)
        self.groups = groups

    def normalise(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = values.chunk(self.groups)
        means, variances = ([torch.zeros_like(self.running_mean) for _ in parts] for _ in range(2))
        outputs = [
            F.batch_norm(part, mean, variance, self.weight, self.bias, True, 1.0, self.eps)
            for part, mean, variance in zip(parts, means, variances, strict=True)
        ]
        return torch.cat(outputs), torch.stack(means).mean(0), torch.stack(variances).mean(0)


class SharedBatchNorm(_StandIn):
    """Statistics over all ranks, on the CPU, where torch's SyncBatchNorm does not run."""

    def normalise(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        last = values.movedim(1, -1).to(self.running_mean.dtype)
        samples = last.flatten(0, -2)
        own_mean = samples.mean(0)
        own = torch.stack([own_mean, (samples - own_mean).square().mean(0), torch.full_like(own_mean, len(samples))])
        means, variances, counts = gather(own[None]).unbind(1)  # ranks hold different numbers of a graph's nodes
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean).square())).sum(0) / count
        scale = torch.rsqrt(variance + self.eps) * (1 if self.weight is None else self.weight)
        output = (last - mean) * scale + (0 if self.bias is None else self.bias)
        return output.to(values.dtype).movedim(-1, 1), mean, variance * count / (count - 1)


def replace_batch_norms(network: nn.Module, replacement: Callable[[_BatchNorm], nn.Module]) -> None:
    for name, child in network.named_children():
        if isinstance(child, _BatchNorm):
            setattr(network, name, replacement(child))
        else:
            replace_batch_norms(child, replacement)


def _synchronised_on_cuda(layer: _BatchNorm) -> nn.Module:
    if hasattr(layer, "act"):
        from timm.layers import convert_sync_batchnorm

        return convert_sync_batchnorm(layer)
    return nn.SyncBatchNorm.convert_sync_batchnorm(layer)


def synchronise_batch_norms(network: nn.Module, device: torch.device) -> None:
    replace_batch_norms(network, _synchronised_on_cuda if device.type == "cuda" else SharedBatchNorm)
