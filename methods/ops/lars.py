"""LARS as multi-tensor calls around torch's fused SGD."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .scaling import TensorScaler


class LARS(torch.optim.SGD):
    """Each tensor's step is scaled by trust·‖w‖/‖g + wd·w‖. A group with `adapt=False` takes plain SGD steps.

    The learning rate may be a 0-d tensor on the device. The papers differ in three details:
    `separate_norms` divides by ‖g‖ + wd·‖w‖ instead (SwAV, LEWEL);
    `rate_in_momentum` applies the learning rate before the momentum (SimCLR, LEWEL);
    `clip` limits the ratio to the learning rate, and then drops the rate (solo-learn).
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust: float = 0.001,
        separate_norms: bool = False,
        rate_in_momentum: bool = False,
        clip: bool = False,
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay=weight_decay, fused=True)
        self.trust = trust
        self.separate_norms = separate_norms
        self.rate_in_momentum = rate_in_momentum
        self.clip = clip
        self._scalers = defaultdict[int, TensorScaler](TensorScaler)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Gradients are overwritten with the scaled directions."""
        settings = [dict(group) for group in self.param_groups]
        for number, group in enumerate(self.param_groups):
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._scale_gradients(weights, group, self._scalers[number])
            group.update(weight_decay=0.0, lr=1.0 if self.rate_in_momentum else group["lr"])
        super().step()
        for group, saved in zip(self.param_groups, settings, strict=True):
            group.update(saved)

    def _scale_gradients(self, weights: list[Any], group: dict[str, Any], scaler: TensorScaler) -> None:
        gradients = [weight.grad for weight in weights]
        decay = group["weight_decay"]
        rate = group["lr"]
        if not group.get("adapt", True):
            torch._foreach_add_(gradients, weights, alpha=decay)
            if self.rate_in_momentum:
                torch._foreach_mul_(gradients, rate)
            return
        weight_norms = _norms(weights)
        if self.separate_norms:
            gradient_norms = _norms(gradients)
            divisors = gradient_norms + decay * weight_norms + 1e-8
            torch._foreach_add_(gradients, weights, alpha=decay)
        else:
            torch._foreach_add_(gradients, weights, alpha=decay)
            gradient_norms = divisors = _norms(gradients)
        ratios = self.trust * weight_norms / divisors
        if self.clip:
            ratios = (ratios / (rate + 1e-30)).clamp_(max=1)
        ratios = torch.where(torch.minimum(weight_norms, gradient_norms) > 0, ratios, 1)
        scaler.scale_(gradients, ratios * rate if self.rate_in_momentum else ratios)


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))
