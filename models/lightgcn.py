"""LightGCN (He et al. 2020): a row for each user and item, smoothed over the graph of their pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..common.ragged import Ragged, Sparse, normalised
from .backbone import Backbone


class LightGCN(Backbone[Sequence[Sparse] | None]):
    """Nodes are the users, then the items. The graph is part of the weights, which mean nothing without it."""

    def __init__(self, links: Ragged, users: int, width: int, layers: int) -> None:
        super().__init__(nn.Module())
        self.users = users
        self.width = width
        self.layers = layers
        tables = [nn.init.xavier_uniform_(torch.empty(rows, width)) for rows in (users, len(links) - users)]
        self.net.register_parameter("table", nn.Parameter(torch.cat(tables)))
        self.net.register_buffer("neighbours", links.values)
        self.net.register_buffer("offsets", links.offsets)
        self.register_buffer("weights", normalised(links).weights, persistent=False)

    @property
    def table(self) -> Tensor:
        return self.net.get_parameter("table")

    @property
    def links(self) -> Ragged:
        return Ragged(self.net.get_buffer("neighbours"), self.net.get_buffer("offsets"))

    def _pooled(self, inputs: Sequence[Sparse] | None) -> Tensor:
        """Every node's vector, on the whole graph or on a view that has a matrix for each layer."""
        states = self.table
        total = self.table.clone()
        for matrix in inputs or [Sparse(self.links, self.get_buffer("weights"))] * self.layers:
            states = matrix @ states
            total += states
        return total.mul_(1 / (self.layers + 1))
