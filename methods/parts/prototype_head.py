"""The projection head of DINO and DINOv2."""

import torch
from torch import Tensor, nn

from ...models.heads import small_weights
from ..ops import unit


class PrototypeHead(nn.Module):
    """An MLP, and prototypes that are compared by cosine: the papers' weight-normalised layer with a gain of 1."""

    def __init__(self, inputs: int, hidden: int, width: int, prototypes: int, norm: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before in (inputs, hidden):
            layers += [nn.Linear(before, hidden), *[nn.BatchNorm1d(hidden)] * norm, nn.GELU()]
        self.mlp = nn.Sequential(*layers, nn.Linear(hidden, width))
        small_weights(self.mlp, std=0.02)  # the authors truncate it at 100 deviations, which changes nothing
        self.prototypes = nn.Parameter(0.02 * torch.randn(prototypes, width))

    def forward(self, features: Tensor) -> Tensor:
        """Embeddings of unit length. `ops.prototype_loss` compares them with the prototypes."""
        return unit(self.mlp(features))
