"""DINOv2 (Oquab et al. 2023): DINO on the class token, iBOT on masked patches, and KoLeo to spread the features."""

from typing import Annotated

import torch
from pydantic import AfterValidator, Field, NonNegativeFloat
from torch import Tensor

from ..common.errors import UserError
from ..common.settings import Share, rising
from ..models.backbone import Backbone
from ..models.tokens import as_vision_transformer
from ..pipelines.batch import Batch
from ..pipelines.images.masks import block_masks
from .base import Output, Setup
from .dino import DINO, GLOBAL_VIEWS
from .ops import Term, koleo, unit_prototypes
from .parts.adapting import Adaptable, Adapting
from .parts.prototype_head import PrototypeHead


class DINOv2(Adaptable, DINO):
    class Config(DINO.Config, Adapting):
        ibot_weight: NonNegativeFloat = 1.0
        """The weight of the loss on masked patches."""
        mask_ratio: Annotated[tuple[Share, Share], AfterValidator(rising)] = (0.1, 0.5)
        """The least and the most of its patches that a masked view loses."""
        koleo_weight: NonNegativeFloat = 0.1
        """The weight of the KoLeo regulariser."""
        koleo_group: int = Field(64, ge=2)
        """KoLeo seeks each image's neighbour among about this many. The authors' group is one device's batch."""

    patch_centre: Tensor
    mask: Tensor
    hidden: Tensor
    hidden_weights: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        transformer = as_vision_transformer(backbone)
        if setup.views[0] != GLOBAL_VIEWS:
            raise UserError("DINOv2 takes two global views of one size first, and then any smaller ones.")
        backbone.learn_mask_token()
        super().__init__(config, backbone, setup)
        self.register_buffer("patch_centre", torch.zeros(config.prototypes))
        self.patching = transformer.patching

    def draw(self, batch: Batch) -> None:
        grid = self.patching.grid(batch.stacks[0])
        masks = block_masks(batch.seed, self.setup.places, self.setup.batch_size, grid, self.config.mask_ratio)
        self.set_drawn(batch, mask=masks.mask, hidden=masks.positions, hidden_weights=masks.weights)

    def forward(self, batch: Batch) -> Output:
        images = len(batch)
        student = self.backbone.multi_crop_features(batch.stacks, self.mask)
        classes, patches = self._embed(self.head, student.pooled, student.tokens)
        with torch.no_grad():
            teacher = self.teacher_backbone.features(batch.stacks[0])
            teacher_classes, teacher_patches = self._embed(self.teacher_head, teacher.pooled, teacher.tokens)

        prototypes = unit_prototypes(self.teacher_head.prototypes)
        dino = self.class_term(classes, teacher_classes, prototypes, images)
        offsets = self.offsets(teacher_patches, prototypes, self.patch_centre, self.hidden_weights > 0)
        weights = self.config.ibot_weight * self.hidden_weights / (GLOBAL_VIEWS * images)
        ibot = Term(patches[None], teacher_patches[None], offsets, weights)
        distillation, (dino_loss, ibot_loss) = self.distil([dino, ibot], prototypes)

        global_views = student.pooled.split(images)[:GLOBAL_VIEWS]
        koleo_loss = torch.stack([koleo(view, self.config.koleo_group) for view in global_views]).sum()
        metrics = {"dino_loss": dino_loss, "ibot_loss": ibot_loss, "koleo_loss": koleo_loss}
        return Output(distillation + self.config.koleo_weight * koleo_loss, features=global_views[0], metrics=metrics)

    def _embed(self, head: PrototypeHead, pooled: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        """The class tokens and the masked patches share the head. No other patch enters it."""
        hidden = tokens.flatten(0, 1).index_select(0, self.hidden)
        return head(torch.cat([pooled, hidden])).split([len(pooled), len(hidden)])
