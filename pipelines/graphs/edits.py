"""GraphCL's views (You et al. 2020): a graph as it is, and with one of four edits. Edits are masks over the batch."""

from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from ...common.ragged import Ragged, whole_share
from ...common.settings import Settings
from ..batch import Batch
from ..resident import Draw, ResidentFeed, by_step, own_rows
from .graphs import Graphs, linked

Edit = Literal["nodes", "subgraph", "edges", "attributes"]
RELEASED_RATIO = 0.1
RELEASED_NEIGHBOURS = 0.2
RELAXATIONS_AT_ONCE = 4
ENTRIES_AT_ONCE = 2**19


class GraphEdits(Settings):
    edits: tuple[Edit, ...] = Field(default=("nodes", "subgraph", "edges", "attributes"), min_length=1)
    """Each graph gets one of these edits, at random."""
    ratio: float = Field(default=0.2, gt=0, lt=1)
    """The share of the nodes or edges that an edit changes."""
    released: bool = False
    """Edit as the authors' code does, which is not as their paper says."""


def lowest(groups: Ragged, keys: Tensor, counts: Tensor) -> Tensor:
    """A mask of the `counts` members of each group that have the lowest keys. Keys are in [0, 1]."""
    order = (groups.owners * 2**31 + (keys * 2**30).long()).argsort()
    return torch.empty_like(order, dtype=torch.bool).scatter_(0, order, groups.places < groups.spread(counts))


def _among(graphs: Graphs, chosen: Tensor, ratio: float, draw: Draw) -> Tensor:
    """A mask of that share of the nodes of the `chosen` graphs."""
    members = graphs.members.take(chosen)
    picked = lowest(members, draw.uniform(len(members.values)), whole_share(members.counts, ratio))
    return _mask_of(graphs, members.values, picked)


def _mask_of(graphs: Graphs, nodes: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(len(graphs.features)).scatter_(0, nodes, values)


def outside_subgraph(graphs: Graphs, chosen: Tensor, settings: GraphEdits, draw: Draw) -> Tensor:
    """A mask of the nodes that a subgraph, grown from a random node, leaves out.

    Give each node an exponential delay, and let it join that long after its first neighbour did. As the delays have no
    memory, the next to join is a uniform draw from the frontier, and all graphs can grow at once.
    """
    part = graphs.take(chosen)
    sizes = part.members.counts
    links = part.links
    delays = -(1 - draw.uniform(len(links))).log()
    times = torch.full_like(delays, torch.inf).index_fill_(0, part.starts[:-1] + draw.below(sizes), 0)
    arrival = links.spread(delays)
    earlier = None
    while earlier is None or not (settings.released or torch.equal(earlier, times)):
        for _ in range(1 if settings.released else RELAXATIONS_AT_ONCE):
            earlier = times
            times = times.scatter_reduce(0, links.owners, times.index_select(0, links.values) + arrival, "amin")
    if settings.released:
        kept = 1 + whole_share(sizes, RELEASED_NEIGHBOURS)
    else:
        kept = sizes - whole_share(sizes, settings.ratio)
    inside = lowest(part.members, 1 - 1 / (1 + times.double()), kept) & times.isfinite()
    return _mask_of(graphs, graphs.members.take(chosen).values, ~inside)


def change_edges(graphs: Graphs, chosen: Tensor, settings: GraphEdits, draw: Draw) -> Graphs:
    """A share of the edges gives way to as many random pairs. The released edit only removes, by direction."""
    part = graphs.take(chosen)
    members = graphs.members.take(chosen)
    links = part.links
    nodes = len(part.links)
    edges = Ragged(links.owners * nodes + links.values, links.offsets[part.starts])
    edges = edges if settings.released else edges.filtered(links.owners < links.values)
    counts = whole_share(edges.counts, RELEASED_RATIO if settings.released else settings.ratio)
    kept = edges.values.masked_select(~lowest(edges, draw.uniform(len(edges.values)), counts))
    if settings.released:
        links = Ragged.from_keys(kept, nodes, nodes)
    else:
        sizes = members.counts.repeat_interleave(counts)
        starts = part.starts[:-1].repeat_interleave(counts)
        first = draw.below(sizes)
        second = (first + 1 + draw.below(sizes - 1)) % sizes
        links = linked(torch.cat([kept // nodes, starts + first]), torch.cat([kept % nodes, starts + second]), nodes)
    changed = Ragged(members.values.index_select(0, links.values), links.offsets)
    return replace(graphs, links=graphs.links.with_rows(members.values, changed), symmetric=not settings.released)


def edited(graphs: Graphs, settings: GraphEdits, draw: Draw) -> Graphs:
    kinds = (len(settings.edits) * draw.uniform(len(graphs))).long()
    ratio = RELEASED_RATIO if settings.released else settings.ratio
    dropped = torch.zeros(len(graphs.features), dtype=torch.bool, device=kinds.device)
    for kind, edit in enumerate(settings.edits):
        chosen = (kinds == kind).nonzero()[:, 0]
        if not len(chosen):
            continue
        if edit == "nodes":
            dropped |= _among(graphs, chosen, ratio, draw)
        elif edit == "subgraph":
            dropped |= outside_subgraph(graphs, chosen, settings, draw)
        elif edit == "edges":
            graphs = change_edges(graphs, chosen, settings, draw)
        else:
            masked = _among(graphs, chosen, ratio, draw).nonzero()[:, 0]
            noise = 0.5 + 0.5 * draw.normal(len(masked), graphs.features.shape[1])
            graphs = replace(graphs, features=graphs.features.index_copy(0, masked, noise))
    return graphs.induced(~dropped)


class EditFeed(ResidentFeed):
    def __init__(self, graphs: Graphs, settings: GraphEdits, device: torch.device) -> None:
        self.graphs = graphs.to(device)
        self.settings = settings
        self.device = device
        entries = len(graphs.links.values) + len(graphs.links)
        self.samples_at_once = min(ENTRIES_AT_ONCE * len(graphs) // entries, 4096)

    def make(self, ids: Tensor, own: slice, draw: Draw) -> list[Batch[Graphs]]:
        plain = self.graphs.take(ids.flatten())
        views = [plain, edited(plain, self.settings, draw)]
        rows = own_rows(ids, own)
        if len(rows) < len(plain):
            views = [view.take(rows) for view in views]
        return by_step(ids[:, own], *views)
