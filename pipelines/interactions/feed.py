"""SGL's views of the graph of users and items, and triples for the ranking loss."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from ...common.errors import UserError
from ...common.ragged import Ragged, Sparse, counting, normalised
from ...common.settings import Settings
from ..batch import Batch
from ..order import Order
from ..resident import Draw, ResidentFeed


class GraphDrops(Settings):
    drop: Literal["edges", "nodes", "layers"] = "edges"
    """What a view drops. With `layers`, each layer drops other edges."""
    ratio: float = Field(default=0.1, ge=0, lt=1)
    """The share that is dropped."""


@dataclass(frozen=True)
class Triples(Batch[list[Sparse]]):
    """`stacks` holds the two views, each a matrix for each layer. Users and items are numbered as the graph's nodes."""

    _: KW_ONLY
    nodes: Tensor  # (3, triples): users, items that they have, and items that they lack
    distinct: list[tuple[Tensor, Tensor]]  # among the users, and among the items that they have; each with its count


class TripleFeed(ResidentFeed):
    def __init__(self, links: Ragged, users: int, layers: int, settings: GraphDrops) -> None:
        """`links` has the neighbours of the users, then those of the items."""
        self.links = links
        self.device = links.values.device
        self.settings = settings
        self._users = users
        self._items = len(links) - users
        self._layers = layers
        self._pairs = len(links.values) // 2
        self._choosy = (links.counts[:users] < self._items).nonzero()[:, 0]
        if not len(self._choosy):
            raise UserError("Every user has every item, which leaves nothing to rank.")
        # The number of items that a user lacks below each that they have, offset so that all users share one search.
        self._gaps = (links.owners * self._items + links.values - users - links.places)[: self._pairs]
        # For each entry, its pair: the users' entries are the pairs, and the items' are the same in another order.
        self._pair_of = torch.cat(
            [counting(self._pairs, links.values), links.values[: self._pairs].argsort(stable=True)]
        )

    def steps_at_once(self, order: Order) -> int:
        return order.steps_per_epoch  # which is how long the views last

    def _view(self, draw: Draw) -> list[Sparse]:
        distinct = self._layers if self.settings.drop == "layers" else 1
        return [normalised(self.links, self._kept(draw)) for _ in range(distinct)] * (self._layers // distinct)

    def _kept(self, draw: Draw) -> Tensor:
        settings = self.settings
        if settings.drop != "nodes":
            kept_pairs = draw.order(self._pairs) < int((1 - settings.ratio) * self._pairs)
            return kept_pairs.index_select(0, self._pair_of)
        nodes = torch.cat([draw.order(count) >= int(settings.ratio * count) for count in (self._users, self._items)])
        return self.links.spread(nodes) & nodes.index_select(0, self.links.values)

    def make(self, ids: Tensor, own: slice, draw: Draw) -> list[Triples]:
        """Users are drawn uniformly, so `ids` gives only their number."""
        users = self._choosy.take(draw.below(torch.full_like(ids, len(self._choosy))))
        counts = self.links.counts.take(users)
        starts = self.links.offsets.take(users)
        liked = self.links.values.take(starts + draw.below(counts))
        lacked = draw.below(self._items - counts)
        skipped = torch.searchsorted(self._gaps, users * self._items + lacked, right=True) - starts
        nodes = torch.stack([users, liked, self._users + lacked + skipped], 1)
        views = (self._view(draw), self._view(draw))
        return [
            Triples(own_ids, views, nodes=triples, distinct=[_distinct(triples[0]), _distinct(triples[1])])
            for own_ids, triples in zip(ids[:, own], nodes[..., own], strict=True)
        ]


def _distinct(nodes: Tensor) -> tuple[Tensor, Tensor]:
    counts = nodes.bincount()
    present = counts.nonzero()[:, 0]
    return present, counts.index_select(0, present)
