"""GCC's views (Qiu et al. 2020): the subgraph that restarting walks from a node visit, described by structure alone."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from ...common.errors import UserError
from ...common.ragged import EMPTY, Ragged, counting, offsets_of
from ...common.settings import Settings
from ..batch import Batch
from ..resident import Draw, ResidentFeed, by_step, own_rows
from .graphs import Graphs

DEGREE_POWER = 0.75
LARGEST_GRAPH = 8192  # nodes; its adjacency is made dense
ENTRIES_AT_ONCE = {"cpu": 2**19, "cuda": 2**25}
# Graphs are padded to share a call to the eigensolver. Padding costs a CPU more than a call does, and a GPU less.
SIZE_STEP = {"cpu": 4, "cuda": 32}


class Walks(Settings):
    restart: float = Field(default=0.8, gt=0, le=1)
    """The chance, at each step, that a walk goes back to its first node."""
    steps: PositiveInt = 256
    """The fewest steps of a walk. A well-connected node gets more."""
    most_steps: int = Field(default=2048, ge=1, le=4096)
    """The most steps of a walk."""
    positions: PositiveInt = 32
    """The number of eigenvectors that describe a node's place in its subgraph."""


def visited(links: Ragged, seeds: Tensor, reach: Tensor, settings: Walks, draw: Draw) -> Ragged:
    """For each seed, the nodes that its trips visit and itself, rising. `reach` is the paper's g."""
    budgets = (reach * math.e / (math.e - 1) / settings.restart).round().long()
    budgets = budgets.clamp_min(settings.steps).clamp_max(settings.most_steps)
    # No trip is shorter than a step, so that many trips are enough. Those that start past the budget are dropped.
    trips = Ragged(counting(int(budgets.sum()), seeds), offsets_of(budgets))
    log_going_on = math.log(max(1 - settings.restart, 1e-30))
    steps = 1 + ((1 - draw.uniform(len(trips.values))).log() / log_going_on).long()  # geometric
    before = offsets_of(steps)
    budgets *= links.counts[seeds] > 0  # a node without neighbours stays alone
    live = (before[:-1] < trips.spread(before[trips.offsets[:-1]] + budgets)).nonzero()[:, 0]
    views = trips.owners.index_select(0, live)
    steps = steps.index_select(0, live)
    nodes = seeds.index_select(0, views)
    keys = [counting(len(seeds), seeds) * len(links) + seeds]
    while len(nodes):
        nodes = links.pick(nodes, draw.uniform(len(nodes)))
        keys.append(views * len(links) + nodes)
        live = (steps > 1).nonzero()[:, 0]
        nodes, views, steps = (each.index_select(0, live) for each in (nodes, views, steps - 1))
    return Ragged.from_keys(torch.cat(keys).unique(), len(seeds), len(links))


def _by_size(sizes: Tensor) -> Iterator[Tensor]:
    step = SIZE_STEP[sizes.device.type]
    classes = (sizes + step - 1) // step
    for size in classes.unique().tolist():
        graphs_at_once = max(ENTRIES_AT_ONCE[sizes.device.type] // (size * step) ** 2, 1)
        yield from (classes == size).nonzero()[:, 0].split(graphs_at_once)


def positions(adjacency: Tensor, sizes: Tensor, count: int) -> Tensor:
    """(graphs, nodes, count): leading eigenvectors of the normalised adjacency, rising, with unit rows."""
    scales = adjacency.sum(2).clamp_min(1).rsqrt()
    places = counting(adjacency.shape[1], sizes)
    matrices = adjacency * scales[:, :, None] * scales[:, None]
    # Below every real eigenvalue, so that padding is never picked.
    matrices.diagonal(dim1=1, dim2=2).copy_(-2.0 * (places >= sizes[:, None]))
    vectors = torch.linalg.eigh(matrices).eigenvectors
    wanted = (sizes[:, None] - 2).clamp(0, count)
    columns = len(places) - wanted + counting(count, sizes)
    picked = vectors.gather(2, columns.clamp_max(len(places) - 1)[:, None].expand(-1, len(places), -1))
    return F.normalize(picked * (columns < len(places))[:, None], dim=2)


class Structure:
    """Cuts subgraphs out of one graph, and gives their nodes GCC's input: eigenvectors, and a flag for the seed."""

    def __init__(self, links: Ragged, settings: Walks) -> None:
        self.links = links
        self.settings = settings
        self._table = None
        if len(links) <= LARGEST_GRAPH:  # a last row and column stand for padding
            self._table = links.values.new_zeros(len(links) + 1, len(links) + 1, dtype=torch.bool)
            self._table[links.owners, links.values] = True
        else:
            self._keys = F.pad(links.owners * len(links) + links.values, (0, 1), value=len(links) ** 2)

    def subgraphs(self, members: Ragged, seeds: Tensor) -> Graphs:
        largest = int(members.counts.max())
        if largest > LARGEST_GRAPH:
            raise UserError(f"A graph has {largest:,} nodes; GCC embeds whole graphs of up to {LARGEST_GRAPH:,}.")

        def describe(group: Tensor) -> tuple[Tensor, ...]:
            ids = members.padded(group)
            adjacency = self._adjacency(ids)
            real = ids != EMPTY
            numbers = members.offsets[group]
            graph, _, neighbour = adjacency.nonzero(as_tuple=True)
            matrices = adjacency.float()
            vectors = positions(matrices, members.counts[group], self.settings.positions)
            rows = (numbers[:, None] + counting(ids.shape[1], ids))[real]
            return rows, vectors[real], matrices.sum(2)[real].long(), numbers.index_select(0, graph) + neighbour

        parts = map(describe, _by_size(members.counts))
        rows, vectors, degrees, neighbours = map(torch.cat, zip(*parts, strict=True))
        order = rows.argsort()
        flags = members.values == members.spread(seeds)
        features = torch.cat([vectors.index_select(0, order), flags[:, None]], 1)
        return Graphs(features, Ragged(neighbours, offsets_of(degrees)).take(order), members.offsets)

    def _adjacency(self, ids: Tensor) -> Tensor:
        """Looking up every pair costs the same whatever the degrees, where listing a hub's neighbours would not."""
        sources = ids[:, :, None]
        targets = ids[:, None]
        if self._table is not None:
            return self._table.take(sources % len(self._table) * len(self._table) + targets % len(self._table))
        keys = sources * len(self.links) + targets
        return (self._keys.take(torch.searchsorted(self._keys, keys)) == keys) & (targets != EMPTY)

    def around(self, seeds: Tensor, draw: Draw) -> Graphs:
        """A view of each node, with the longer walks of evaluation."""
        return self.subgraphs(visited(self.links, seeds, self.links.counts[seeds], self.settings, draw), seeds)


class WalkFeed(ResidentFeed):
    samples_at_once = 256

    def __init__(self, links: Ragged, settings: Walks, device: torch.device) -> None:
        self.structure = Structure(links.to(device), settings)
        self.device = device
        self._reach = self.structure.links.counts.double() ** DEGREE_POWER
        self._thresholds = (self._reach * 2**20).long().cumsum(0)

    def make(self, ids: Tensor, own: slice, draw: Draw) -> list[Batch[Graphs]]:
        """Seeds are drawn by degree, so `ids` gives only their number."""
        seeds = torch.searchsorted(self._thresholds, draw.below(self._thresholds[-1].expand_as(ids)), right=True)
        twice = seeds.flatten().repeat(2)
        structure = self.structure
        rows = own_rows(ids, own, 2)
        members = visited(structure.links, twice, self._reach[twice], structure.settings, draw)
        views = structure.subgraphs(members.take(rows), twice[rows]).chunk(2)
        return by_step(seeds[:, own], *views)
