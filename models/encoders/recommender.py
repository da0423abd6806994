"""A recommender: LightGCN with the user's own ids, and its top-k lists."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...common.devices import products
from ...common.ragged import EMPTY, Ragged, counting
from ...pipelines.graphs.graphs import linked
from ...pipelines.interactions.files import read_pairs
from ...pipelines.tables import numbered, sorted_names
from ..lightgcn import LightGCN
from .base import TableEncoder, load_strictly, read_weights

SCORES_AT_ONCE = {"cpu": 2**22, "cuda": 2**27}
Scorer = Callable[[Tensor], Tensor]  # from users, or EMPTY for an unknown one, to a score for every item


@dataclass
class Recommender(TableEncoder):
    backbone: LightGCN
    users: list[str]
    items: list[str]

    def __post_init__(self) -> None:
        # Among the weights, since a file's description is limited to 100 MB.
        names = np.frombuffer(json.dumps([self.users, self.items]).encode(), np.uint8)
        self.backbone.net.register_buffer("names", torch.tensor(names))

    @classmethod
    def untrained(cls, pairs: tuple[list[str], list[str]], width: int, layers: int) -> "Recommender":
        users, items = map(sorted_names, pairs)
        ends = numbered(pairs[0], users), len(users) + numbered(pairs[1], items)
        links = linked(torch.from_numpy(ends[0]), torch.from_numpy(ends[1]), len(users) + len(items))
        return cls(LightGCN(links, len(users), width, layers), users, items)

    def description(self) -> dict[str, Any]:
        return {"domain": "interactions", "layers": self.backbone.layers}

    def embed(self, data: Path, device: torch.device) -> tuple[Tensor, list[str]]:
        """The file's users and items that were trained on, named `user:ID` and `item:ID`."""
        users, items = (set(column) for column in read_pairs(data))
        names = [
            *(("user", name, name in users) for name in self.users),
            *(("item", name, name in items) for name in self.items),
        ]
        with torch.no_grad():
            vectors = self.backbone.to(device).pooled(None)[torch.tensor([wanted for _, _, wanted in names])]
        return vectors.float(), [f"{kind}:{name}" for kind, name, wanted in names if wanted]

    @cached_property
    def _popularity(self) -> Tensor:
        """Each item's rank from the bottom. Ties go to the lower id."""
        order = self.backbone.links.counts[len(self.users) :].argsort(descending=True, stable=True)
        return -order.argsort().float()

    def by_popularity(self, users: Tensor) -> Tensor:
        return self._popularity.to(users.device).repeat(len(users), 1)

    def by_model(self) -> Scorer:
        """A user who was not trained on gets the most popular items."""
        with torch.no_grad():
            users_table, items_table = self.backbone.pooled(None).float().tensor_split([len(self.users)])

        def score(users: Tensor) -> Tensor:
            scores = products(users_table[users], items_table)
            scores[users == EMPTY] = self._popularity.to(users.device)
            return scores

        return score

    def best_items(self, users: Tensor, count: int, score: Scorer) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For a block of users at a time: their places in `users`, their best new items, and the scores.

        A score of −∞ marks a place that a user with too few new items cannot fill.
        """
        links = self.backbone.links
        for places in counting(len(users), users).split(max(SCORES_AT_ONCE[users.device.type] // len(self.items), 1)):
            scores, known = score(users[places]), (users[places] != EMPTY).nonzero()[:, 0]
            had = links.take(users[places[known]])
            scores[had.spread(known), had.values - len(self.users)] = -torch.inf
            best, items = scores.topk(min(count, len(self.items)))
            yield places, items, best

    def recommendations(self, users: Sequence[str], count: int, device: torch.device) -> Iterator[tuple[Any, ...]]:
        """Rows of user, rank, item and score."""
        self.backbone.to(device)
        numbers = torch.from_numpy(numbered(users, self.users)).to(device)
        for block in self.best_items(numbers, count, self.by_model()):
            for place, items, scores in zip(*(each.tolist() for each in block), strict=True):
                for rank, (item, score) in enumerate(zip(items, scores, strict=True), 1):
                    if score > -np.inf:
                        yield users[place], rank, self.items[item], round(score, 6)


def load_recommender(where: str | Path) -> Recommender:
    tensors, description = read_weights(Path(where).expanduser(), "interactions")
    users, items = json.loads(tensors["names"].numpy().tobytes())
    links, width = Ragged(tensors["neighbours"], tensors["offsets"]), tensors["table"].shape[1]
    recommender = Recommender(LightGCN(links, len(users), width, description["layers"]), users, items)
    load_strictly(recommender.backbone.net, tensors, where)
    return recommender
