"""Graph encoders: GraphCL's, which sees node labels, and GCC's, which sees structure alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor

from ...common.errors import UserError
from ...common.progress import Progress, say
from ...common.ragged import counting
from ...common.settings import Settings
from ...pipelines.graphs.files import GraphFile, read_graphs
from ...pipelines.graphs.graphs import Graphs
from ...pipelines.graphs.walks import Structure, Walks
from ...pipelines.resident import Draw
from ..backbone import Backbone
from ..gin import build_gin
from .base import TableEncoder, described_by, evaluating, load_strictly, read_weights
from .baseline import fitted_baseline

BATCH = 256


class GinShape(Settings):
    width: PositiveInt = 32
    """The length of a node's vector in each layer."""
    layers: PositiveInt = 3
    """How many times each node gathers from its neighbours."""


@dataclass
class GraphEncoder(TableEncoder):
    backbone: Backbone[Graphs]
    shape: GinShape
    kinds: list[str]  # the node labels that it knows
    walks: Walks | None  # GCC's
    columns: tuple[str, ...] = ()  # of an edge list, as the run was told them

    @classmethod
    def untrained(cls, shape: GinShape, kinds: list[str], walks: Walks | None) -> "GraphEncoder":
        inputs = walks.positions + 1 if walks else len(kinds) or 1
        return cls(build_gin(walks is not None, inputs, shape.width, shape.layers), shape, kinds, walks)

    def description(self) -> dict[str, Any]:
        walks = self.walks.model_dump() if self.walks else None
        return {
            "domain": "graphs",
            "shape": self.shape.model_dump(),
            "kinds": self.kinds,
            "walks": walks,
            "columns": list(self.columns),
        }

    def check(self, file: GraphFile) -> None:
        """Refuse a file that cannot be encoded."""
        if self.walks is None and file.is_one_graph:
            raise UserError(
                f"{file.path} holds one graph, and GraphCL embeds whole graphs. For its nodes, train gcc-base."
            )
        file.require_kinds(self.kinds)

    def _views(self, file: GraphFile, ids: Tensor, device: torch.device) -> Iterator[list[Graphs]]:
        """For each batch, the views whose features are averaged."""
        self.check(file)
        graphs = file.graphs(self.kinds).to(device)
        draw = Draw(0, device)
        structure = Structure(graphs.links, self.walks) if self.walks else None
        for batch in ids.to(device).split(BATCH):
            if structure is None:
                yield [graphs.take(batch)]
            elif file.is_one_graph:
                yield [structure.around(batch, draw) for _ in range(2)]
            else:  # the seed is the first node of the highest degree
                members = graphs.members.take(batch)
                degrees = graphs.links.counts[members.values]
                ranked = (members.owners * len(graphs.links) - degrees).argsort(stable=True)
                seeds = members.values[ranked[members.offsets[:-1]]]
                yield [structure.subgraphs(members, seeds)]

    def encode(self, file: GraphFile, ids: Tensor, device: torch.device) -> Tensor:
        backbone = self.backbone.to(device)
        parts = []
        with evaluating(backbone), Progress("embedding", len(ids)) as progress:
            for views in self._views(file, ids, device):
                parts.append(torch.stack([backbone(view) for view in views]).mean(0).float())
                progress.update(BATCH * len(parts))
        return torch.cat(parts)

    def embed(self, data: Path, device: torch.device) -> tuple[Tensor, list[str]]:
        file = read_graphs(data, remembered=self.columns)
        say(file.account)
        return self.encode(file, counting(len(file.names), file.starts), device), file.names

    def untrained_baseline(self, file: GraphFile, device: torch.device) -> "GraphEncoder":
        """The same network with random weights, and with batch-norm statistics fitted to the data."""

        def batches_of(ids: NDArray[np.int64]) -> Iterator[Graphs]:
            return (views[0] for views in self._views(file, torch.from_numpy(ids), device))

        build = partial(self.untrained, self.shape, self.kinds, self.walks)
        return fitted_baseline(build, batches_of, len(file.names), device)


def load_graph_encoder(where: str | Path) -> GraphEncoder:
    tensors, description = read_weights(Path(where).expanduser(), "graphs")
    with described_by(where):
        walks = Walks(**description["walks"]) if description["walks"] else None
        kinds = list(map(str, description["kinds"]))
        encoder = GraphEncoder.untrained(GinShape(**description["shape"]), kinds, walks)
        encoder.columns = tuple(map(str, description.get("columns", ())))
    load_strictly(encoder.backbone.net, tensors, where)
    return encoder
