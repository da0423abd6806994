"""Rotation prediction (Gidaris et al. 2018): say by how many quarter turns an image was turned."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.backbone import Backbone
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup


def quarter_turns(images: Tensor) -> tuple[Tensor, Tensor]:
    """All four counter-clockwise turns of each image, and the number of turns of each result."""
    turned = torch.cat([images.movedim(1, -1).rot90(turns, (1, 2)) for turns in range(4)]).contiguous().movedim(-1, 1)
    return turned, torch.arange(4 * len(images), device=images.device) // len(images)


class Rotation(Method):
    capturable = True
    view_count = 1
    needs_square_views = True

    def __init__(self, config: MethodConfig, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.head = nn.Linear(backbone.width, 4)

    def forward(self, batch: Batch) -> Output:
        images, turns = quarter_turns(batch.stacks[0])
        logits = self.head(self.backbone(images))
        accuracy = 100 * (logits.argmax(1) == turns).float().mean()
        return Output(F.cross_entropy(logits, turns), chance=math.log(4), metrics={"pretext_accuracy": accuracy})
