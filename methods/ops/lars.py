"""LARS as multi-tensor calls around torch's fused SGD."""

from typing import Any

import torch
from torch import Tensor


class LARS(torch.optim.SGD):
    """Each tensor's step is scaled by trust·‖w‖/‖g + wd·w‖. A group with `adapt=False` takes plain SGD steps.

    The papers differ in three details:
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
        self.trust, self.separate_norms, self.rate_in_momentum, self.clip = (
            trust,
            separate_norms,
            rate_in_momentum,
            clip,
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Gradients are overwritten with the scaled directions."""
        settings = [dict(group) for group in self.param_groups]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                self._scale_gradients(weights, [weight.grad for weight in weights], group)
            group.update(weight_decay=0.0, lr=1.0 if self.rate_in_momentum else group["lr"])
        super().step()
        for group, saved in zip(self.param_groups, settings, strict=True):
            group.update(saved)

    def _scale_gradients(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        decay, rate, adapt = group["weight_decay"], group["lr"], group.get("adapt", True)
        if not (adapt and self.separate_norms):
            torch._foreach_add_(gradients, weights, alpha=decay)
        if adapt:
            sizes, slopes = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
            divisors = slopes + decay * sizes + 1e-8 if self.separate_norms else slopes
            ratios = self.trust * sizes / divisors
            if self.clip:
                ratios = (ratios / max(rate, 1e-12)).clamp_(max=1)
            if self.separate_norms:
                torch._foreach_add_(gradients, weights, alpha=decay)
            torch._foreach_mul_(gradients, torch.where((sizes > 0) & (slopes > 0), ratios, 1).unbind())
        if self.rate_in_momentum:
            torch._foreach_mul_(gradients, rate)
