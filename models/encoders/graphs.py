"""Graph encoders: GraphCL's, which sees node labels, and GCC's, which sees structure alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from ...common.errors import UserError
from ...common.progress import Progress
from ...common.ragged import counting
from ...common.settings import Settings
from ...pipelines.graphs.files import GraphFile, read_graphs
from ...pipelines.graphs.graphs import Graphs
from ...pipelines.graphs.walks import Structure, Walks
from ...pipelines.resident import Draw
from ..backbone import Backbone
from ..gin import build_gin
from .base import TableEncoder, evaluating, load_strictly, read_weights

BATCH = 256
STATISTICS_SAMPLE = 1024


class GinShape(Settings):
    width: PositiveInt = 32
    layers: PositiveInt = 3


@dataclass
class GraphEncoder(TableEncoder):
    backbone: Backbone
    shape: GinShape
    kinds: list[str]  # the node labels that it knows
    walks: Walks | None  # GCC's

    @classmethod
    def untrained(cls, shape: GinShape, kinds: list[str], walks: Walks | None) -> "GraphEncoder":
        inputs = walks.positions + 1 if walks else len(kinds) or 1
        return cls(build_gin(walks is not None, inputs, shape.width, shape.layers), shape, kinds, walks)

    def description(self) -> dict[str, Any]:
        walks = self.walks.model_dump() if self.walks else None
        return {"domain": "graphs", "shape": self.shape.model_dump(), "kinds": self.kinds, "walks": walks}

    def _views(self, file: GraphFile, ids: Tensor, device: torch.device) -> Iterator[list[Graphs]]:
        """For each batch, the views whose features are averaged."""
        graphs, draw = file.graphs(self.kinds).to(device), Draw(0, device)
        if self.walks is None and file.is_one_graph:
            raise UserError(
                f"{file.path} holds one graph, and GraphCL embeds whole graphs. For its nodes, train gcc-base."
            )
        structure = Structure(graphs.links, self.walks) if self.walks else None
        for own in ids.to(device).split(BATCH):
            if structure is None:
                yield [graphs.take(own)]
            elif file.is_one_graph:
                yield [structure.around(own, draw) for _ in range(2)]
            else:  # the seed is the first node of the highest degree
                members = graphs.members.take(own)
                ranked = (members.owners * len(graphs.links) - graphs.links.counts[members.values]).argsort(stable=True)
                yield [structure.subgraphs(members, members.values[ranked[members.offsets[:-1]]])]

    def encode(self, file: GraphFile, ids: Tensor, device: torch.device) -> Tensor:
        backbone, parts = self.backbone.to(device), []
        with evaluating(backbone), Progress("embedding", len(ids)) as progress:
            for views in self._views(file, ids, device):
                parts.append(torch.stack([backbone(view) for view in views]).mean(0).float())
                progress.update(BATCH * len(parts))
        return torch.cat(parts)

    def embed(self, data: Path, device: torch.device) -> tuple[Tensor, list[str]]:
        file = read_graphs(data)
        return self.encode(file, counting(len(file.names), file.starts), device), file.names

    def untrained_baseline(self, file: GraphFile, device: torch.device) -> "GraphEncoder":
        """The same network with random weights, and with batch-norm statistics fitted to the data."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            twin, ids = self.untrained(self.shape, self.kinds, self.walks), torch.randperm(len(file.names))
        batches = (views[0] for views in twin._views(file, ids[:STATISTICS_SAMPLE], device))
        torch.optim.swa_utils.update_bn(batches, twin.backbone.to(device))
        return twin


def load_graph_encoder(where: str | Path) -> GraphEncoder:
    tensors, description = read_weights(Path(where).expanduser(), "graphs")
    walks = Walks(**description["walks"]) if description["walks"] else None
    encoder = GraphEncoder.untrained(GinShape(**description["shape"]), description["kinds"], walks)
    load_strictly(encoder.backbone.net, tensors, where)
    return encoder
