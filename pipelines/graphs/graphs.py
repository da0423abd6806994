"""Several graphs as one, in flat tensors: a whole data set, or a view of a batch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...common.ragged import Ragged, Sparse, counting, offsets_of
from ..batch import Samples


def linked(sources: Tensor, targets: Tensor, nodes: int) -> Ragged:
    """Each node's neighbours, rising, without self-loops or repeats. Edges go both ways."""
    keys = torch.cat([sources * nodes + targets, targets * nodes + sources])
    keys = keys[(sources != targets).repeat(2)]
    # On a CPU, NumPy sorts several times as fast as torch does.
    keys = torch.from_numpy(np.sort(keys.numpy())) if keys.is_cpu else keys.sort().values
    return Ragged.from_keys(keys.unique_consecutive(), nodes, nodes)


@dataclass(frozen=True)
class Graphs(Samples):
    features: Tensor  # (nodes, width)
    links: Ragged  # each node's neighbours
    starts: Tensor  # (graphs + 1,): a graph's nodes are neighbours in the numbering
    symmetric: bool = True

    def __len__(self) -> int:
        return len(self.starts) - 1

    def to(self, device: torch.device) -> "Graphs":
        return Graphs(self.features.to(device), self.links.to(device), self.starts.to(device), self.symmetric)

    @cached_property
    def members(self) -> Ragged:
        return Ragged(counting(len(self.features), self.starts), self.starts)

    @cached_property
    def adjacency(self) -> Sparse:
        if self.symmetric:
            return Sparse(self.links)
        nodes = len(self.links)
        reversed_keys = (self.links.values * nodes + self.links.owners).sort().values
        return Sparse(self.links, transposed=Sparse(Ragged.from_keys(reversed_keys, nodes, nodes)))

    @cached_property
    def pooling(self) -> Sparse:
        """Sums each graph's nodes."""
        graph_of_node = Ragged(self.members.owners, counting(len(self.features) + 1, self.starts))
        return Sparse(self.members, transposed=Sparse(graph_of_node))

    def take(self, ids: Tensor) -> "Graphs":
        members = self.members.take(ids)
        links = self.links.take(members.values)
        links.values.add_(links.spread(counting(len(links), ids) - members.values))
        return Graphs(self.features.index_select(0, members.values), links, members.offsets, self.symmetric)

    def part(self, start: int, stop: int) -> "Graphs":
        starts = self.starts[start : stop + 1]
        first = int(starts[0])
        last = int(starts[-1])
        offsets = self.links.offsets[first : last + 1]
        links = Ragged(self.links.values[int(offsets[0]) : int(offsets[-1])] - first, offsets - offsets[0])
        return Graphs(self.features[first:last], links, starts - first, self.symmetric)

    def induced(self, keep: Tensor) -> "Graphs":
        """The kept nodes, and the edges among them."""
        numbers = offsets_of(keep)
        kept = keep.nonzero()[:, 0]
        links = self.links.filtered(self.links.spread(keep) & keep.index_select(0, self.links.values))
        links = Ragged(numbers.index_select(0, links.values), offsets_of(links.counts.index_select(0, kept)))
        return Graphs(self.features.index_select(0, kept), links, numbers[self.starts], self.symmetric)
