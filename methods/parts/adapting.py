"""How a pretrained vision transformer is protected while it goes on learning."""

from pydantic import Field, NonNegativeInt, PositiveInt

from ...common.settings import Settings, Share
from ...models.adapters import Adapters
from ...models.backbone import Backbone
from ...models.tokens import VisionTransformer


class Adapting(Settings):
    rank: PositiveInt = 16
    """The rank of a pretrained ViT's adapters."""
    adapter_share: Share = 0.4
    """The share of the learning rate that the adapters get."""
    whole_blocks: NonNegativeInt = 1
    """The last blocks of a pretrained ViT, in which every weight learns. The blocks below them get adapters."""
    frozen_share: float = Field(0.5, ge=0, lt=1)
    """The share of a pretrained ViT's blocks, from the first, that stays as it is and needs no backward pass."""

    def adapters_for(self, backbone: Backbone) -> Adapters | None:
        if backbone.pretrained and isinstance(backbone, VisionTransformer):
            return Adapters(backbone, self.rank, self.whole_blocks, self.frozen_share)
        return None
