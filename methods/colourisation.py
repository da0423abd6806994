"""Colourisation (Zhang et al. 2016): from lightness alone, classify each pixel's colour."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from ..common.errors import UserError
from ..models.backbone import Backbone
from ..models.networks import Front, to_lab
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Setup
from .ops import full_precision, gather
from .parts.decoder import Decoder

BIN_STEP = 10
NEIGHBOURS = 10
SOFTNESS = 5.0
PIXEL_STRIDE = 4
GREY_CHROMA = 5
DISPLAY_TEMPERATURE = 0.38


def colour_bins() -> Tensor:
    """The points of a grid in the ab plane that are nearest to some sRGB colour."""
    levels = torch.linspace(0, 1, 48)
    cells = (to_lab(torch.cartesian_prod(levels, levels, levels))[:, 1:] / BIN_STEP).round().long() + 11
    taken = (cells[:, 0] * 23 + cells[:, 1]).unique()
    return BIN_STEP * (torch.stack([taken // 23, taken % 23], 1) - 11.0)


class Colourisation(Method):
    class Config(MethodConfig):
        hidden: PositiveInt = 512
        """The channels at the start of the decoder."""
        stages: PositiveInt = 3
        """The decoder's doublings of size."""

    capturable = True
    view_count = 1
    needs_square_views = True
    bins: Tensor
    counts: Tensor

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        if not isinstance(backbone.front, Front) or backbone.front.name != "lightness":
            raise UserError("Colourisation needs `front: lightness`, or the backbone would see the answer.")
        self.register_buffer("bins", colour_bins())
        self.register_buffer("counts", torch.zeros(len(self.bins)))  # the prior, gathered as training goes
        self.decoder = Decoder(backbone.width, config.hidden, len(self.bins), config.stages)

    def _rgb(self, views: Tensor) -> Tensor:
        front = self.backbone.front
        assert isinstance(front, Front)
        return views * front.std + front.mean

    def predict(self, views: Tensor) -> Tensor:
        return self.decoder(self.backbone(views, spatial=True), -(-views.shape[2] // PIXEL_STRIDE)).movedim(1, -1)

    @torch.no_grad()
    @full_precision
    def targets(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Each target pixel's nearest bins, and their shares times the pixel's weight."""
        colours = (
            to_lab(self._rgb(views[..., ::PIXEL_STRIDE, ::PIXEL_STRIDE]))[:, 1:].movedim(1, -1).nan_to_num(0, 0, 0)
        )
        closeness, nearest = (colours @ self.bins.T).sub_(self.bins.square().sum(1) / 2).topk(NEIGHBOURS)
        shares = (closeness / SOFTNESS**2).softmax(-1)
        self.counts += gather(
            torch.zeros_like(self.counts).index_add_(0, nearest.flatten(), shares.flatten())[None]
        ).sum(0)
        prior = self.counts / self.counts.sum()
        rarity = 1 / (0.5 * prior + 0.5 / len(prior))
        coloured = colours.abs().amax((1, 2, 3), keepdim=True) > GREY_CHROMA
        return nearest, shares * (rarity / (prior * rarity).sum())[nearest[..., :1]] * coloured

    def forward(self, batch: Batch) -> Output:
        nearest, weights = self.targets(batch.stacks[0])
        log_shares = self.predict(batch.stacks[0]).log_softmax(-1, dtype=weights.dtype)
        return Output(-(weights * log_shares.gather(-1, nearest)).sum(-1).mean())

    def pictures(self, batch: Batch) -> list[Tensor]:
        """The image, its lightness, and that coloured in."""
        from kornia.color import lab_to_rgb

        views = batch.stacks[0]
        front = self.backbone.front
        assert isinstance(front, Front)
        colours = ((self.predict(views).to(self.bins.dtype) / DISPLAY_TEMPERATURE).softmax(-1) @ self.bins).movedim(
            -1, 1
        )
        lightness = to_lab(self._rgb(views))[:, :1]
        colours = F.interpolate(colours.to(lightness.dtype), views.shape[2:], mode="bilinear")
        return [
            views,
            *((lab_to_rgb(torch.cat([lightness, ab], 1)) - front.mean) / front.std for ab in (0 * colours, colours)),
        ]
