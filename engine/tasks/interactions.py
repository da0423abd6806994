"""Pairs of a user and an item."""

import hashlib
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import nn

from ...common.settings import Settings
from ...evaluation.ranking import HeldOutPairs
from ...models.encoders.recommender import Recommender
from ...pipelines.interactions.feed import GraphDrops, TripleFeed
from ...pipelines.interactions.files import read_pairs
from ..config import Columns
from .resident import ResidentConfig, ResidentTask


class LightGcnShape(Settings):
    width: PositiveInt = 64
    layers: PositiveInt = 3


class InteractionConfig(ResidentConfig):
    backbone: Literal["lightgcn"] = "lightgcn"
    weights: None = None  # a table belongs to its own users and items
    chunks: Literal[1] = 1
    lightgcn: LightGcnShape = LightGcnShape()
    views: GraphDrops = GraphDrops()
    columns: Columns = ()  # of the user and the item, by heading or number; default: found


class InteractionTask(ResidentTask):
    Config = InteractionConfig
    unit = "pairs"
    encoder: Recommender

    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype, network: nn.Module | None) -> None:
        super().__init__(config, device, dtype, network)
        pairs = read_pairs(config.data[0], config.columns)
        self.encoder = Recommender.untrained(pairs, config.lightgcn.width, config.lightgcn.layers)
        self.samples = len(self.encoder.backbone.links.values) // 2
        self._val = HeldOutPairs(self.encoder, config.val, config.columns) if config.val else None

    def describe(self) -> str:
        return f"{self.samples:,} pairs of {len(self.encoder.users):,} users and {len(self.encoder.items):,} items"

    def fingerprint(self) -> str:
        return hashlib.sha256(
            b"".join(each.cpu().numpy().tobytes() for each in self.backbone.net.buffers())
        ).hexdigest()

    def open_feed(self) -> TripleFeed:
        backbone = self.encoder.backbone
        return TripleFeed(backbone.links.to(self.device), backbone.users, backbone.layers, self.config.views)

    def evaluate(self, samples: int, board: Any) -> dict[str, float]:
        return self._val.score(self.device) if self._val else {}
