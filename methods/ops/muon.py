"""Muon (Jordan et al. 2024): a weight matrix steps along its momentum with all singular values set near 1."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # an odd quintic that takes (0, 1] to about [0.7, 1.2] in five rounds
ROUNDS = 5
MOMENTUM = 0.95
ADAMW_STEP_SIZE = 0.2  # the usual root mean square of AdamW's step, so that the two share a rate and a weight decay


def orthogonalise(matrices: Tensor) -> Tensor:
    """Nearly U Vᵀ, for each U S Vᵀ of the (matrices, rows, columns)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    for _ in range(ROUNDS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices


class Muon(torch.optim.AdamW):
    """Muon for the groups with `orthogonal=True`, and AdamW for the others. A convolution counts as a matrix.

    Unlike torch's, it takes matrices of one shape together, in any `dtype`, and obeys `found_inf` on the device.
    """

    def __init__(self, params: Any, *arguments: Any, dtype: torch.dtype | None = None, **named: Any) -> None:
        super().__init__(params, *arguments, **named)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """The matrices' gradients are used up, and set to None."""
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if group.get("orthogonal") and weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._step_matrices(weights, group)
        super().step()

    def _step_matrices(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        skipped = getattr(self, "found_inf", weights[0].new_zeros(())) != 0
        earlier = torch.stack(momenta)
        gradients = torch.where(skipped, earlier, torch.stack([weight.grad for weight in weights]))
        momentum = earlier.lerp_(gradients, 1 - MOMENTUM)
        torch._foreach_copy_(momenta, momentum.unbind())

        nesterov = gradients.lerp_(momentum, MOMENTUM).flatten(2)
        directions = orthogonalise(nesterov.to(self._dtype)).to(momentum.dtype).reshape(momentum.shape)
        rate = (group["lr"] * ~skipped).to(momentum.dtype)
        directions *= rate * (ADAMW_STEP_SIZE * max(nesterov.shape[1:]) ** 0.5)
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        torch._foreach_sub_(weights, directions.unbind())
        for weight in weights:
            weight.grad = None
