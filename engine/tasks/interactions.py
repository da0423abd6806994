"""Pairs of a user and an item."""

import hashlib
from functools import cached_property
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import nn

from ...common.errors import UserError
from ...common.settings import Settings
from ...evaluation.ranking import HeldOutPairs, without_trained
from ...models.encoders.recommender import Recommender
from ...pipelines.interactions.feed import GraphDrops, TripleFeed
from ...pipelines.interactions.files import read_pairs
from ...pipelines.interactions.splits import split_pairs
from ..config import Names
from .resident import ResidentConfig, ResidentTask


class LightGcnShape(Settings):
    width: PositiveInt = 64
    """The length of each user's and item's vector."""
    layers: PositiveInt = 3
    """How many times the vectors are smoothed over the graph."""


class InteractionConfig(ResidentConfig):
    backbone: Literal["lightgcn"] = "lightgcn"
    """The only network for pairs."""
    weights: None = None
    """There are no starting weights, since a table of vectors belongs to its own users and items."""
    chunks: Literal[1] | None = 1
    """Gradient caching does not apply, since every step uses the whole graph."""
    lightgcn: LightGcnShape = LightGcnShape()
    """The size of the network."""
    views: GraphDrops = GraphDrops()
    """What each view of the graph drops."""
    columns: Names = ()
    """The columns of the user, the item and perhaps the rating, by heading or number. By default they are found."""
    min_rating: float | None = None
    """Rows rated below this are left out. Null leaves out those rated 0 or less."""
    split: Literal["random", "time"] | None = None
    """Hold out some of each user's pairs for validation and for a test: random ones, or the latest."""
    val_share: float = Field(default=0.1, ge=0, lt=0.5)
    """With `split`, the share of the pairs that is for validation."""
    test_share: float = Field(default=0.1, ge=0, lt=0.5)
    """With `split`, the share that is left for `viewmill eval rank`."""


class InteractionTask(ResidentTask[InteractionConfig]):
    Config = InteractionConfig
    samples_are = "pairs"
    encoder: Recommender

    def __init__(
        self, config: InteractionConfig, device: torch.device, dtype: torch.dtype, network: nn.Module | None
    ) -> None:
        super().__init__(config, device, dtype, network)
        if config.backbone_options:
            raise UserError("backbone_options is for images and text. Set the keys under `lightgcn` instead.")
        if config.split and config.val:
            raise UserError("Give --split or --val, not both: --split makes its own validation set.")
        file = read_pairs(config.data, config.columns, config.min_rating, timed=config.split == "time")
        if config.min_rating is not None and not file.is_rated:
            raise UserError("--min-rating needs ratings. Head their column 'rating', or name it third in --columns.")
        validation = None
        if config.split:
            file, validation = split_pairs(file, config.val_share, config.test_share, config.seed)
        self.samples = len(file.pairs)
        self.accounts = [file.account.describe("pairs")]
        self.encoder = Recommender.untrained(file.pairs, config.lightgcn.width, config.lightgcn.layers)
        self.encoder.columns = file.columns
        self.encoder.min_rating = config.min_rating
        if config.val:
            val = without_trained(read_pairs(config.val, config.columns, config.min_rating), self.encoder)
            self.accounts.append(val.account.describe("validation pairs"))
            validation = val.pairs
        self.encoder.validation = validation
        self.encoder.description()  # refuses now what could not be saved later
        self._val = HeldOutPairs(self.encoder, validation) if validation else None

    @property
    def has_validation_set(self) -> bool:
        return self._val is not None

    def summary(self) -> str:
        text = f"{self.samples:,} pairs of {len(self.encoder.users):,} users and {len(self.encoder.items):,} items"
        if self.config.split and self.config.test_share:
            text += ". `viewmill eval rank RUN`, with the same --data, scores the test pairs"
        return text

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for buffer in self.backbone.net.buffers():
            digest.update(buffer.cpu().numpy().tobytes())
        return digest.hexdigest()

    def open_feed(self) -> TripleFeed:
        backbone = self.encoder.backbone
        return TripleFeed(backbone.links.to(self.device), backbone.users, backbone.layers, self.config.views)

    def evaluate(self, samples: int, board: object) -> dict[str, float]:
        return self._val.score(self.device) | self._baseline if self._val else {}

    @cached_property
    def _baseline(self) -> dict[str, float]:
        assert self._val
        name, scorer = self._val.baseline
        return {f"{name}_recall": self._val.score(self.device, scorer=scorer)["recall"]}
