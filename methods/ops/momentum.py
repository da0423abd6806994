"""The exponential moving average (EMA) that moves a target network towards the online one."""

import torch
from torch import Tensor, nn

from ...common.schedules import cosine

UNFUSED_DEVICES = {"cpu"}  # where a multi-tensor call is a loop anyway


def _averaged(network: nn.Module, buffers: bool) -> list[Tensor]:
    statistics = [buffer for buffer in network.buffers() if buffer.is_floating_point()] if buffers else []
    return [*network.parameters(), *statistics]


@torch.no_grad()
def momentum_update(target: nn.Module, online: nn.Module, momentum: float | Tensor, buffers: bool = False) -> None:
    """target ← m·target + (1 − m)·online, in multi-tensor calls. `buffers` includes the batch-norm statistics."""
    moved = _averaged(target, buffers)
    towards = _averaged(online, buffers)
    if not isinstance(momentum, Tensor):
        torch._foreach_lerp_(moved, towards, 1 - momentum)
    elif momentum.device.type in UNFUSED_DEVICES:  # one pass over memory
        torch._foreach_lerp_(moved, towards, [(1 - momentum).to(moved[0].dtype)] * len(moved))
    else:  # a fused lerp takes only a weight that the host knows
        steps = torch._foreach_sub(towards, moved)
        torch._foreach_mul_(steps, (1 - momentum).to(moved[0].dtype))
        torch._foreach_add_(moved, steps)


def annealed_momentum(start: float, progress: float) -> float:
    """Rises from `start` to 1 along a cosine, as `progress` goes from 0 to 1."""
    return cosine(start, 1.0, progress)
