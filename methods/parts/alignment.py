"""LEWEL's head (Huang et al. 2022): the global projector also says where each aligned feature should look."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ...common.errors import UserError
from ...common.settings import Share
from ...models.backbone import Backbone
from ..base import MethodConfig
from ..ops import unit

SHOWN_SLOTS = 6


class AlignmentConfig(MethodConfig):
    width: PositiveInt = 256
    """The width of the embedding that the loss sees."""
    groups: PositiveInt = 4
    """The groups of channels that have alignment maps of their own. There are width / groups aligned embeddings."""
    scale: PositiveFloat = 1.0
    """The temperature of the alignment maps."""
    global_weight: Share = 0.5
    """The share of the loss that the global embedding has."""
    maps: Literal["learned", "uniform", "grid"] = "learned"
    """Where the alignment maps come from. uniform and grid are the paper's ablations."""
    coupled: bool = True
    """Take the maps' scores from the global projector, and not from a third one."""


def alignment_maps(scores: Tensor, scale: float) -> Tensor:
    """(images, positions, d) scores as weights that sum to 1 over positions."""
    return (unit(scores) / scale).softmax(1)


def align(features: Tensor, maps: Tensor, groups: int) -> Tensor:
    """(images, slots, channels), from (images, positions, channels). Each group of channels has maps of its own."""
    by_group = (each.unflatten(2, (groups, -1)) for each in (maps.to(features.dtype), features))
    return torch.einsum("ipgs,ipgc->isgc", *by_group).flatten(2)


def grid_maps(height: int, width: int, slots: int, device: torch.device) -> Tensor:
    """(positions, slots): the cells of the squarest grid with that many."""
    rows = next(rows for rows in range(math.isqrt(slots), 0, -1) if slots % rows == 0)
    positions = torch.eye(height * width, device=device).view(-1, height, width)
    return F.adaptive_avg_pool2d(positions, (rows, slots // rows)).flatten(1)


class AlignedHead(nn.Module):
    def __init__(self, config: AlignmentConfig, channels: int, projector: Callable[[], nn.Module]) -> None:
        super().__init__()
        if channels % config.groups or config.width % config.groups:
            raise UserError(f"method.groups must divide both method.width and the backbone's {channels} channels.")
        self.config = config
        self.whole = projector()
        self.aligned = projector()
        self.scorer = projector() if config.maps == "learned" and not config.coupled else None

    def project(self, feature_map: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The global embedding, and the features and maps as (images, positions, …)."""
        config = self.config
        features = feature_map.flatten(2).transpose(1, 2)
        pooled = features.mean(1)
        images, positions, _ = features.shape
        if positions == 1:
            raise UserError("LEWEL needs a feature map larger than 1×1. Use larger views, or a -cifar ResNet.")
        if config.maps == "uniform":
            return (self.whole(pooled), features, features.new_full((images, positions, config.width), 1 / positions))
        if config.maps == "grid":
            cells = grid_maps(
                feature_map.shape[2], feature_map.shape[3], config.width // config.groups, features.device
            )
            return self.whole(pooled), features, cells.repeat(1, config.groups).expand(images, -1, -1)
        if self.scorer is None:  # one call, so that batch norm sees pooled and local vectors together
            both = on_vectors(self.whole, torch.cat([pooled[:, None], features], 1))
            return both[:, 0], features, alignment_maps(both[:, 1:], config.scale)
        return self.whole(pooled), features, alignment_maps(on_vectors(self.scorer, features), config.scale)

    def forward(self, feature_map: Tensor) -> Tensor:
        """(images, 1 + slots, d): the global embedding, then the aligned ones."""
        whole, features, maps = self.project(feature_map)
        return torch.cat([whole[:, None], on_vectors(self.aligned, align(features, maps, self.config.groups))], 1)


class AlignedEncoder(nn.Module):
    def __init__(self, backbone: Backbone, head: AlignedHead) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, views: Tensor) -> Tensor:
        return self.head(self.backbone(views, spatial=True))

    def pictures(self, views: Tensor) -> list[Tensor]:
        """The views, then the same dimmed outside each of the first maps."""
        feature_map = self.backbone(views, spatial=True)
        maps = self.head.project(feature_map)[2][..., :SHOWN_SLOTS].float()
        maps = (maps - maps.amin(1, keepdim=True)) / (maps.amax(1, keepdim=True) - maps.amin(1, keepdim=True) + 1e-9)
        lights = F.interpolate(maps.mT.unflatten(2, feature_map.shape[2:]), views.shape[2:], mode="bilinear")
        return [views, *(views.amin() + (views - views.amin()) * light for light in lights.split(1, 1))]


def on_vectors(network: nn.Module, vectors: Tensor) -> Tensor:
    """Apply a head to (images, several, width), with batch-norm statistics over all the vectors."""
    return network(vectors.flatten(0, 1)).unflatten(0, vectors.shape[:2])
