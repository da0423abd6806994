"""Context encoders (Pathak et al. 2016): paint in a hidden part of the image."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ..common.collectives import own_rows
from ..common.devices import to_device
from ..common.settings import Share
from ..models.backbone import Backbone
from ..models.encoders.images import ImageEncoder
from ..pipelines.batch import Batch
from .base import Method, MethodConfig, Output, Part, Setup
from .ops.precision import widened
from .parts.decoder import Decoder

RIM_WEIGHT = 10.0
NOISE_RESOLUTION = 0.06
HIDDEN_SHARE = 0.25
CONTEXT_SIDE = 4


class Inpainting(Method):
    class Config(MethodConfig):
        mask: Literal["centre", "random"] = "centre"
        """Hide the centre, or random blobs. With blobs, the whole image is predicted."""
        rim: NonNegativeInt = 4
        """The pixels at the edge of the centre patch that stay visible."""
        bottleneck: PositiveInt = 4000
        """The width of the layer between the encoder and the decoder."""
        hidden: PositiveInt = 512
        """The channels at the start of the decoder."""
        stages: PositiveInt = 4
        """The decoder's doublings of size."""
        adversarial: Share = 0.0
        """The share of the adversarial loss. The paper uses 0.001 for its pictures, and none for its features."""

    view_count = 1
    needs_square_views = True

    def __init__(self, config: Config, backbone: Backbone, setup: Setup) -> None:
        super().__init__(config, backbone, setup)
        channels = setup.encoder_as(ImageEncoder).preprocessing.format.channels
        cells = CONTEXT_SIDE**2
        # Fully connected, so that every part of the context can reach every part of the hole.
        self.context = nn.Sequential(
            *(
                nn.AdaptiveAvgPool2d(CONTEXT_SIDE),
                nn.Flatten(),
                nn.Linear(cells * backbone.width, config.bottleneck, False),
            ),
            *(
                nn.BatchNorm1d(config.bottleneck),
                nn.LeakyReLU(0.2),
                nn.Linear(config.bottleneck, cells * config.hidden),
            ),
            nn.Unflatten(1, (config.hidden, CONTEXT_SIDE, CONTEXT_SIDE)),
        )
        self.decoder = Decoder(config.hidden, config.hidden, channels, config.stages)
        self.critic = _critic(channels) if config.adversarial else None

    def optimiser_settings(self) -> dict[Part, dict[str, float]]:
        return {self.critic: {"share": 0.1}} if self.critic else {}

    def masks(self, batch: Batch) -> tuple[Tensor, Tensor, slice]:
        """Where the image is hidden, the weight of each predicted pixel, and the predicted rows and columns."""
        views = batch.stacks[0]
        size = views.shape[2]
        if self.config.mask == "random":
            side = max(round(NOISE_RESOLUTION * size), 4)
            noise = own_rows(torch.rand(self.setup.batch_size, 1, side, side, generator=batch.shared_generator()))
            noise = F.interpolate(to_device(noise, views.device), size, mode="bicubic")
            hidden = noise <= noise.flatten(1).kthvalue(int(HIDDEN_SHARE * size * size)).values[:, None, None, None]
            return hidden, hidden / HIDDEN_SHARE, slice(None)
        patch = slice(size // 4, size - size // 4)
        rim = min(self.config.rim, size // 8)
        hidden = torch.zeros(size, size, dtype=torch.bool, device=views.device)
        hidden[patch.start + rim : patch.stop - rim, patch.start + rim : patch.stop - rim] = True
        return hidden, torch.where(hidden[patch, patch], 1.0, RIM_WEIGHT), patch

    def paint(self, views: Tensor, hidden: Tensor, patch: slice) -> Tensor:
        context = self.context(self.backbone(views.masked_fill(hidden, 0), spatial=True))  # 0 is the mean colour
        return self.decoder(context.contiguous(memory_format=torch.channels_last), len(range(views.shape[2])[patch]))

    def forward(self, batch: Batch) -> Output:
        hidden, weights, patch = self.masks(batch)
        views = batch.stacks[0]
        painted = self.paint(views, hidden, patch)
        target = views[..., patch, patch]
        error = (weights * (widened(painted) - target).square()).mean()
        if self.critic is None:
            return Output(error)
        # One backward pass serves both players: each sees the other as fixed.
        fixed = {name: parameter.detach() for name, parameter in self.critic.named_parameters()}
        fooling = F.softplus(-widened(torch.func.functional_call(self.critic, fixed, painted))).mean()
        judging = (
            F.softplus(-widened(self.critic(target))).mean() + F.softplus(widened(self.critic(painted.detach()))).mean()
        )
        return Output(
            error.lerp(fooling, self.config.adversarial) + judging, metrics={"error": error, "critic": judging}
        )

    def pictures(self, batch: Batch) -> list[Tensor]:
        """The image, what the network sees, and that painted in."""
        hidden, _, patch = self.masks(batch)
        views = batch.stacks[0]
        painted = views.clone()
        painted[..., patch, patch] = self.paint(views, hidden, patch)
        return [views, views.masked_fill(hidden, 0), torch.where(hidden, painted, views)]


def _critic(channels: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(channels, 64, 3, 2, 1, bias=False), nn.LeakyReLU(0.2)]
    for before, after in pairwise((64, 128, 256, 512)):
        layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1))
