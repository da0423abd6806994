"""Moving a target network towards the online one."""

import math

import torch
from torch import nn


@torch.no_grad()
def momentum_update(target: nn.Module, online: nn.Module, momentum: float, buffers: bool = False) -> None:
    """target ← m·target + (1 − m)·online, in one multi-tensor call. `buffers` includes the batch-norm statistics."""
    moved, towards = (
        [*network.parameters(), *(buffer for buffer in network.buffers() if buffers and buffer.is_floating_point())]
        for network in (target, online)
    )
    torch._foreach_lerp_(moved, towards, 1 - momentum)


def annealed_momentum(start: float, progress: float) -> float:
    """Rises from `start` to 1 along a cosine, as `progress` goes from 0 to 1."""
    return 1 - (1 - start) * (1 + math.cos(math.pi * progress)) / 2
