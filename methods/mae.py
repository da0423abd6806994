"""Masked autoencoders (He et al. 2022): encode a quarter of an image's patches, and predict the pixels of the rest."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from ..common.errors import UserError
from ..models.backbone import Backbone, Features
from ..models.heads import xavier
from ..models.packed_vit import run_blocks
from ..models.positions import sine_cosine_positions
from ..models.tokens import VisionTransformer, as_vision_transformer, rows_of_each
from ..pipelines.batch import Batch
from ..pipelines.images.masks import shuffled_patches
from .base import Method, MethodConfig, Output, Setup
from .ops.precision import widened

CHANNELS_PER_HEAD = 32
EPSILON = 1e-6


class Blocks(Backbone[Tensor]):
    """From tokens to tokens. It takes more memory than the encoder, and as a backbone it is chunked and compiled."""

    net: nn.ModuleList

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(nn.ModuleList(Block(width, width // CHANNELS_PER_HEAD, qkv_bias=True) for _ in range(depth)))
        self.width = width

    def _pooled(self, inputs: Tensor) -> Tensor:
        return run_blocks(list(self.net), [inputs], first_only=[False])[0]


class Decoder(nn.Module):
    """Attention does not depend on the tokens' order, so they stay shuffled: the visible ones, then the hidden."""

    def __init__(self, inputs: int, width: int, depth: int, outputs: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.blocks = Blocks(width, depth)
        self.predict = nn.Sequential(nn.LayerNorm(width, EPSILON), nn.Linear(width, outputs))

    def forward(self, encoded: Features, order: Tensor) -> Tensor:
        """(images, hidden patches, values of a patch)."""
        hidden = order.shape[1] - encoded.tokens.shape[1]
        known = widened(self.embed(torch.cat([encoded.pooled[:, None], encoded.tokens], 1)))
        tokens = torch.cat([known, self.mask_token.expand(len(known), hidden, -1)], 1)
        positions = F.embedding(order, sine_cosine_positions(encoded.grid, len(self.mask_token), tokens))
        tokens = tokens + F.pad(positions, (0, 0, 1, 0))  # the class token has no position
        return self.predict(self.blocks(tokens)[:, -hidden:])


class MAE(Method):
    class Config(MethodConfig):
        mask_ratio: float = Field(0.75, gt=0, lt=1)
        """The share of the patches that is hidden."""
        decoder_width: int = Field(512, gt=0, multiple_of=CHANNELS_PER_HEAD)
        """The width of the decoder."""
        decoder_depth: PositiveInt = 8
        """The number of the decoder's blocks."""
        standardise: bool = True
        """Predict each patch's pixels less their mean, and divided by their deviation."""

    capturable = True
    view_count = 1
    needs_finetuning = True
    order: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        transformer = as_vision_transformer(backbone)
        self.patching = transformer.patching
        values = transformer.patch_layer.weight[0].numel()
        self.decoder = Decoder(backbone.width, config.decoder_width, config.decoder_depth, values)
        xavier(self.decoder)
        if not backbone.pretrained:
            _initialise(transformer)

    def describe(self) -> str:
        return "kNN and linear probes mean little for MAE. Judge it with `viewmill eval finetune`."

    def draw(self, batch: Batch) -> None:
        patches = self.patching.count(batch.stacks[0])
        if patches < 2:
            raise UserError("MAE needs views of several patches. Raise --image-size, or use a smaller patch.")
        self.set_drawn(batch, order=shuffled_patches(batch.seed, self.setup.places, patches))

    def forward(self, batch: Batch) -> Output:
        views = batch.stacks[0]
        visible, hidden = self._visible_and_hidden()
        encoded = self.backbone.features(views, keep=visible)
        predicted = self.decoder(encoded, self.order)

        pixels = widened(rows_of_each(self.patching.cut(views), hidden))
        mean, deviation = self._statistics(pixels)
        loss = F.mse_loss(widened(predicted), (pixels - mean) / deviation)
        return Output(loss, features=encoded.tokens.mean(1))

    def _visible_and_hidden(self) -> list[Tensor]:
        patches = self.order.shape[1]
        visible = min(max(int(patches * (1 - self.config.mask_ratio)), 1), patches - 1)
        return list(self.order.split([visible, patches - visible], 1))

    def _statistics(self, pixels: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if not self.config.standardise:
            return 0.0, 1.0
        return pixels.mean(2, keepdim=True), (pixels.var(2, keepdim=True) + EPSILON).sqrt()

    def pictures(self, batch: Batch) -> list[Tensor]:
        """The image, what the encoder sees, and that filled in. Each prediction gets its patch's true statistics."""
        self.draw(batch)
        views = batch.stacks[0]
        visible, hidden = self._visible_and_hidden()
        patches = self.patching.cut(views)
        mean, deviation = self._statistics(rows_of_each(patches, hidden))
        predicted = self.decoder(self.backbone.features(views, keep=visible), self.order) * deviation + mean
        places = hidden[..., None].expand_as(predicted)
        filled = patches.scatter(1, places, predicted.to(patches.dtype))
        return [self.patching.join(each, views) for each in (patches, patches.scatter(1, places, 0.0), filled)]


def _initialise(backbone: VisionTransformer) -> None:
    """The positions are fixed. They are written into timm's own table, so an export needs nothing else."""
    net = backbone.net
    xavier(net)
    if isinstance(class_token := getattr(net, "cls_token", None), Tensor):
        nn.init.normal_(class_token, std=0.02)
    if isinstance(table := getattr(net, "pos_embed", None), Tensor):
        positions = sine_cosine_positions(net.patch_embed.grid_size, table.shape[2], table)  # type: ignore[union-attr, arg-type]
        table.requires_grad_(False).copy_(F.pad(positions, (0, 0, table.shape[1] - len(positions), 0)))
