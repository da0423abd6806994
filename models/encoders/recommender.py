"""A recommender: LightGCN with the user's own ids, and its top-k lists."""

import base64
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...common.devices import products
from ...common.errors import UserError
from ...common.progress import say
from ...common.ragged import EMPTY, Ragged, counting
from ...pipelines.graphs.graphs import linked
from ...pipelines.interactions.files import PairFile, Pairs, read_pairs
from ...pipelines.tables.names import Names, numbered
from ..lightgcn import LightGCN
from .base import TableEncoder, described_by, load_strictly, read_weights

SCORES_AT_ONCE = {"cpu": 2**22, "cuda": 2**27}
MOST_VALIDATION_BYTES = 90_000_000  # safetensors limits a file's description to 100 MB
Scorer = Callable[[Tensor], Tensor]  # from users to a new tensor with a score for every item


@dataclass
class Recommender(TableEncoder):
    backbone: LightGCN
    users: list[str]
    items: list[str]
    columns: tuple[str, ...] = ()  # with `min_rating`, how the run was told to read its files
    min_rating: float | None = None
    validation: Pairs | None = None  # the users have these items too, so they are not offered

    def __post_init__(self) -> None:
        # Among the weights, since a file's description is limited in size.
        names = np.frombuffer(json.dumps([self.users, self.items]).encode(), np.uint8)
        self.backbone.net.register_buffer("names", torch.tensor(names))

    @classmethod
    def untrained(cls, pairs: Pairs, width: int, layers: int) -> "Recommender":
        users = pairs.users.distinct
        items = pairs.items.distinct
        user_nodes = torch.from_numpy(pairs.users.codes)
        item_nodes = len(users) + torch.from_numpy(pairs.items.codes)
        links = linked(user_nodes, item_nodes, len(users) + len(items))
        return cls(LightGCN(links, len(users), width, layers), users, items)

    def description(self) -> dict[str, Any]:
        return {
            "domain": "interactions",
            "layers": self.backbone.layers,
            "columns": list(self.columns),
            "min_rating": self.min_rating,
            "validation": self._packed_validation,
        }

    @cached_property
    def _packed_validation(self) -> str | None:
        """Not among the weights, since a run may resume with another --val."""
        if self.validation is None:
            return None
        columns = [(names.distinct, names.codes.tolist()) for names in (self.validation.users, self.validation.items)]
        packed = base64.b64encode(zlib.compress(json.dumps(columns).encode(), level=1)).decode()
        if len(packed) > MOST_VALIDATION_BYTES:
            raise UserError(f"{len(self.validation):,} validation pairs are too many to keep with the weights.")
        return packed

    @property
    def training_pairs(self) -> Pairs:
        links = self.backbone.links
        pairs = len(links.values) // 2
        users = links.owners[:pairs].cpu().numpy()
        items = links.values[:pairs].cpu().numpy() - len(self.users)
        return Pairs(Names(self.users, users), Names(self.items, items))

    def read(
        self, paths: Path | Sequence[Path], columns: Sequence[str] = (), min_rating: float | None = None
    ) -> PairFile:
        """Pairs, read as the run's were unless the options say otherwise."""
        return read_pairs(paths, columns, self.min_rating if min_rating is None else min_rating, self.columns)

    def embed(self, data: Path, device: torch.device) -> tuple[Tensor, list[str]]:
        """The file's users and items that were trained on, named `user:ID` and `item:ID`."""
        file = self.read(data)
        users = numbered(file.pairs.users.distinct, self.users)
        items = numbered(file.pairs.items.distinct, self.items)
        say(file.account.describe("pairs"))
        if EMPTY in users or EMPTY in items:
            say(f"{(users == EMPTY).sum():,} users and {(items == EMPTY).sum():,} items were not trained on: no rows.")
        users = users[users != EMPTY]
        items = items[items != EMPTY]
        names = [f"user:{self.users[user]}" for user in users] + [f"item:{self.items[item]}" for item in items]
        nodes = torch.from_numpy(np.concatenate([users, len(self.users) + items]))
        with torch.no_grad():
            return self.backbone.to(device).pooled(None)[nodes].float(), names

    @cached_property
    def _popularity(self) -> Tensor:
        """Each item's rank from the bottom. Ties go to the lower id."""
        order = self.backbone.links.counts[len(self.users) :].argsort(descending=True, stable=True)
        return -order.argsort().float()

    def by_popularity(self, users: Tensor) -> Tensor:
        return self._popularity.to(users.device).repeat(len(users), 1)

    def by_model(self) -> Scorer:
        with torch.no_grad():
            users_table, items_table = self.backbone.pooled(None).float().tensor_split([len(self.users)])
        return lambda users: products(users_table[users], items_table)

    def best_items(
        self, names: Sequence[str], count: int, score: Scorer, masked: Pairs | None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For a block of users at a time: their places in `names`, their best items, and the scores.

        Training pairs and `masked` ones are never offered. A user who was not trained on gets the most popular items.
        A score of −∞ marks a place that a user with too few new items cannot fill.
        """
        links = self.backbone.links
        device = links.values.device
        users = torch.from_numpy(numbered(names, self.users)).to(device)
        masked_items = self._items_of(names, masked).to(device) if masked else None
        users_at_once = max(SCORES_AT_ONCE[device.type] // len(self.items), 1)
        for places in counting(len(users), users).split(users_at_once):
            is_known = users[places] != EMPTY
            scores = score(users[places].clamp_min(0))
            scores[~is_known] = self._popularity.to(device)
            known = is_known.nonzero()[:, 0]
            had = links.take(users[places[known]])
            scores[had.spread(known), had.values - len(self.users)] = -torch.inf
            if masked_items is not None:
                also_had = masked_items.take(places)
                scores[also_had.owners, also_had.values] = -torch.inf
            best, items = scores.topk(min(count, len(self.items)))
            yield places, items, best

    def _items_of(self, names: Sequence[str], pairs: Pairs) -> Ragged:
        """For each named user, the numbers of their items in `pairs`."""
        users = pairs.users.among(names)
        items = pairs.items.among(self.items)
        keys = (users * len(self.items) + items)[(users != EMPTY) & (items != EMPTY)]
        return Ragged.from_keys(torch.from_numpy(np.sort(keys)), len(names), len(self.items))

    def recommendations(
        self, users: Sequence[str], count: int, device: torch.device
    ) -> Iterator[tuple[str, int, str, float]]:
        """Rows of user, rank, item and score."""
        self.backbone.to(device)
        for block in self.best_items(users, count, self.by_model(), self.validation):
            for place, items, scores in zip(*(each.tolist() for each in block), strict=True):
                for rank, (item, score) in enumerate(zip(items, scores, strict=True), 1):
                    if score > -np.inf:
                        yield users[place], rank, self.items[item], round(score, 6)


def _unpacked(packed: str) -> Pairs:
    try:
        columns = json.loads(zlib.decompress(base64.b64decode(packed)))
    except zlib.error as error:
        raise ValueError(error) from error
    users, items = (Names(distinct, np.array(codes, np.int64)) for distinct, codes in columns)
    return Pairs(users, items)


def load_recommender(where: str | Path) -> Recommender:
    tensors, description = read_weights(Path(where).expanduser(), "interactions")
    with described_by(where):
        users, items = json.loads(tensors["names"].numpy().tobytes())
        links = Ragged(tensors["neighbours"], tensors["offsets"])
        backbone = LightGCN(links, len(users), tensors["table"].shape[1], int(description["layers"]))
        recommender = Recommender(backbone, users, items, tuple(map(str, description.get("columns", ()))))
        if description.get("min_rating") is not None:
            recommender.min_rating = float(description["min_rating"])
        if description.get("validation"):
            recommender.validation = _unpacked(description["validation"])
    load_strictly(recommender.backbone.net, tensors, where)
    return recommender
