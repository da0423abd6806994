"""A frozen teacher: a network that a method learns from, and never changes."""

from typing import Self

import torch
from torch import Tensor, nn

from ...models.backbone import Backbone, Features


class FrozenTeacher(nn.Module):
    """It follows the method to its device, stays in evaluation mode, and is left out of checkpoints.

    The method loads it again when a run resumes.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone.requires_grad_(False).eval()
        self.register_state_dict_post_hook(_drop_from_state)
        self.register_load_state_dict_pre_hook(_add_to_state)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(self, views: Tensor) -> Features:
        return self.backbone.features(views)


def _drop_from_state(teacher: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name in [name for name in state if name.startswith(prefix)]:
        del state[name]


def _add_to_state(teacher: FrozenTeacher, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Its own weights, so that a strict load misses none."""
    state.update(teacher.backbone.state_dict(prefix=f"{prefix}backbone."))
