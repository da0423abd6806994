"""How a pretrained vision transformer is protected while it goes on learning."""

from pydantic import Field, NonNegativeInt, PositiveInt

from ...common.settings import Settings, Share
from ...models.adapters import Adapters
from ...models.backbone import Backbone
from ...models.tokens import VisionTransformer
from ..base import Method, Part, Setup


class Adapting(Settings):
    rank: PositiveInt = 16
    """The rank of a pretrained ViT's adapters."""
    adapter_share: Share = 0.4
    """The share of the learning rate that the adapters get."""
    whole_blocks: NonNegativeInt = 1
    """The last blocks of a pretrained ViT, in which every weight learns. The blocks below them get adapters."""
    frozen_share: float = Field(0.5, ge=0, lt=1)
    """The share of a pretrained ViT's blocks, from the first, that stays as it is and needs no backward pass."""


class Adaptable(Method):
    """Put it first among a method's bases. The method's settings must include `Adapting`."""

    def __init__(self, config: Adapting, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.adapters = None
        if backbone.pretrained and isinstance(backbone, VisionTransformer):
            self.adapters = Adapters(backbone, config.rank, config.whole_blocks, config.frozen_share)

    def after_update(self, step: int) -> None:
        if self.adapters:
            self.adapters.merge()
        super().after_update(step)

    def optimiser_settings(self) -> dict[Part, dict[str, float]]:
        settings = super().optimiser_settings()
        if self.adapters:
            settings[self.adapters] = {"share": self.config.adapter_share}
        return settings

    def describe(self) -> str:
        lines = [super().describe(), self.adapters.describe() if self.adapters else ""]
        return "\n".join(filter(None, lines))
