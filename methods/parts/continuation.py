"""What `adapt` and `distil` share: an optional teacher, and a learning rate that suits the pretrained backbone."""

from ...common.settings import Share
from ...models.backbone import Backbone
from ...models.norms import batch_norms
from ...pipelines.batch import Batch
from ..base import Method, Part, Setup
from .distillation import Distillation, Teaching


class Continuation(Method):
    class Config(Teaching):
        transformer_share: Share = 0.02
        """Replaces continuing.backbone_share for weights without batch norm, such as a ViT's or a ConvNeXt's."""

    capturable = True

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        self.distillation = Distillation(config, backbone, setup) if config.teacher else None

    def before_step(self, step: int) -> None:
        if self.distillation and step == 0:
            self.distillation.fit_heads(self.backbone)

    def draw(self, batch: Batch) -> None:
        if self.distillation and not batch.ids.is_meta:  # a step that is only sized must not fill the cache
            self.distillation.targets.prepare(batch)

    def optimiser_settings(self) -> dict[Part, dict[str, float]]:
        # Batch norm lets a network take steps that would undo the pretraining of any other.
        if self.backbone.pretrained and not batch_norms(self.backbone):
            return {self.backbone: {"share": self.config.transformer_share}}
        return {}

    def describe(self) -> str:
        return self.distillation.describe() if self.distillation else ""
