"""What the engine adds to a vision transformer: dropping tokens, and packing crops into one pass."""

from collections.abc import Sequence
from functools import partial

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from ..common.settings import Settings
from ..models.backbone import Features
from ..models.tokens import Crops, VisionTransformer
from .training_backbone import TrainingBackbone

# Packing saves calls and costs copies. On a CPU it measures faster up to about this many tokens × channels.
MOST_PACKED_VALUES_ON_CPU = 2**19


class TokenDropping(Settings):
    """A vision transformer sees only some of each view's patches, and so takes less time."""

    first: float = Field(default=0.0, ge=0, lt=1)
    """The share of the patches that is dropped at the start. 0 drops none."""
    last: float = Field(default=0.0, ge=0, lt=1)
    """The share that is dropped in the last stage."""
    until: float = Field(default=0.9, gt=0, le=1)
    """The share of the run after which no patch is dropped."""
    stages: PositiveInt = 3
    """The number of equally long stages before that, which lead evenly from the first share to the last."""

    @property
    def is_used(self) -> bool:
        return self.first > 0 or self.last > 0

    def share(self, progress: float) -> float:
        stage = int(self.stages * progress / self.until)
        if stage >= self.stages:
            return 0.0
        return self.first + (self.last - self.first) * stage / max(self.stages - 1, 1)


def _encode_crops(backbone: VisionTransformer, crops: Sequence[Crops]) -> list[Features]:
    return backbone.encode_crops(crops)


class TrainingViT(TrainingBackbone):
    """Patches are dropped only from passes in training mode whose tokens the method does not read."""

    dropped_share = 0.0

    def __init__(
        self,
        plain: VisionTransformer,
        chunks: int = 1,
        compiled: bool = False,
        frozen_norms: bool = False,
        packs_crops: bool | None = None,
    ) -> None:
        super().__init__(plain, chunks, compiled, frozen_norms)
        self._patching = plain.patching
        self._token_width = plain.token_width
        self._packs_crops = packs_crops
        self._encode = partial(torch.compile(_encode_crops, dynamic=False) if compiled else _encode_crops, plain)

    def _forward_stacks(self, stacks: Sequence[Tensor], spatial: bool) -> Tensor:
        if spatial:
            return super()._forward_stacks(stacks, spatial)
        return torch.cat([each.pooled for each in self._encode_all([self._thinned(stack) for stack in stacks])])

    def features(self, inputs: Tensor, keep: Tensor | None = None, mask: Tensor | None = None) -> Features:  # type: ignore[override]
        return self._encode_all([Crops(inputs, keep, mask, needs_tokens=True)])[0]

    def multi_crop_features(self, stacks: Sequence[Tensor], mask: Tensor | None = None) -> Features:
        first = Crops(stacks[0], None, mask, needs_tokens=True)
        encoded = self._encode_all([first, *map(self._thinned, stacks[1:])])
        return encoded[0]._replace(pooled=torch.cat([each.pooled for each in encoded]))

    def _thinned(self, images: Tensor) -> Crops:
        patches = self._patching.count(images)
        kept = max(round((1 - self.dropped_share) * patches), 1)
        if not self.training or kept == patches:
            return Crops(images)
        return Crops(images, torch.rand(len(images), patches, device=images.device).topk(kept, sorted=False).indices)

    def _encode_all(self, crops: Sequence[Crops]) -> list[Features]:
        if self.chunks > 1:
            return [self._encode_in_chunks(each) for each in crops]
        if self._packs(crops):
            return self._encode(crops)
        return [self._encode([each])[0] for each in crops]

    def _packs(self, crops: Sequence[Crops]) -> bool:
        if self._packs_crops is not None:
            return self._packs_crops
        tokens = sum(len(each.images) * self._patching.count(each.images) for each in crops)
        return crops[0].images.device.type == "cpu" and tokens * self._token_width <= MOST_PACKED_VALUES_ON_CPU

    def _encode_in_chunks(self, crops: Crops) -> Features:
        def encode(images: Tensor, keep: Tensor | None, mask: Tensor | None) -> Features:
            return self._encode([Crops(images, keep, mask, crops.needs_tokens)])[0]

        return self._features_in_chunks(encode, crops.images, crops.keep, crops.mask)
