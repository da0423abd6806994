"""CLEAR (Wu et al. 2020): SimCLR's loss on two edits of a sentence, and the masked-token loss on a third copy."""

import torch.nn.functional as F
from pydantic import PositiveFloat

from ..common.collectives import all_sum_, ranks
from ..common.errors import UserError
from ..models.backbone import Backbone
from ..models.encoders.text import TextEncoder
from ..models.heads import mlp
from ..pipelines.batch import Batch
from ..pipelines.text.vocabulary import Sentences
from .base import Method, MethodConfig, Output, Setup
from .ops import nt_xent


class CLEAR(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 0.1
        """The softmax temperature of the loss."""
        masked_weight: PositiveFloat = 1.0
        """The weight of the masked-token loss."""

    domain = "text"
    view_count = None
    remedy = "lower optimiser.lr, or delete fewer words"

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        if setup.views != (2, 1):
            raise UserError("CLEAR takes two views of a sentence and a masked copy. Set views.masked, such as to 0.15.")
        self.head = mlp(backbone.width, backbone.width, backbone.width, norm=False, bias=True, last_bias=True)
        self.token_head, self.token_bias = setup.encoder_as(TextEncoder).token_head()

    def forward(self, batch: Batch[Sentences]) -> Output:
        edited, masked = batch.stacks
        first, second = self.head(self.backbone(edited)).chunk(2)
        contrast = nt_xent(first, second, self.config.temperature)

        # Logits are made only where a token is asked for, against the encoder's own table of tokens.
        states = self.token_head(self.backbone.features(masked).tokens)
        logits = F.linear(states, self.setup.encoder_as(TextEncoder).token_table, self.token_bias)
        asked = all_sum_(masked.asked.new_full((), len(masked.asked))).clamp_min(1)
        guessing = F.cross_entropy(logits, masked.answers, reduction="sum") * ranks() / asked
        loss = contrast + self.config.masked_weight * guessing
        return Output(loss, first, metrics={"contrast_loss": contrast, "masked_loss": guessing})
