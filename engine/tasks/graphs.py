"""Graphs: whole ones under edits, for GraphCL, or the surroundings of nodes, for GCC."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from ...common.errors import UserError
from ...models.encoders.graphs import GinShape, GraphEncoder, load_graph_encoder
from ...pipelines.graphs.edits import EditFeed, GraphEdits
from ...pipelines.graphs.files import read_graphs
from ...pipelines.graphs.walks import WalkFeed, Walks
from ...pipelines.resident import ResidentFeed
from .resident import ResidentConfig, ResidentTask

MOST_SCORED = 2000  # during a run; the SVMs take time in the square of it


class _GinConfig(ResidentConfig):
    backbone: Literal["gin"] = "gin"
    gin: GinShape = GinShape()
    labels: Path | None = None  # a table of ids and labels, for scoring; those of --val where there is one


class GraphConfig(_GinConfig):
    views: GraphEdits = GraphEdits()


class WalkConfig(_GinConfig):
    views: Walks = Walks()


class GraphTask(ResidentTask):
    Config: ClassVar[type[_GinConfig]] = GraphConfig
    unit = "graphs"
    encoder: GraphEncoder

    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype, network: nn.Module | None) -> None:
        super().__init__(config, device, dtype, network)
        self.file = read_graphs(config.data[0], None if config.val else config.labels)
        self._scored = read_graphs(config.val, config.labels) if config.val else self.file
        self._walks = config.views if isinstance(config.views, Walks) else None
        if self.file.is_one_graph and not self._walks:
            raise UserError(
                f"{config.data[0]} holds one graph, and GraphCL compares many. "
                "Add a column headed 'graph', or train gcc-base on its nodes."
            )
        if self._walks and not len(self.file.links.values):
            raise UserError(f"{config.data[0]} has no edge between two different nodes.")
        self.samples = len(self.file.links if self._walks else self.file.names)
        self.views = 1, 1
        if config.weights:
            self.encoder = load_graph_encoder(config.weights)
            if self.encoder.walks != self._walks:
                raise UserError(f"{config.weights} was trained by another method, or with other walks.")
            self.backbone.pretrained = True
        else:
            self.encoder = GraphEncoder.untrained(config.gin, [] if self._walks else self.file.kinds(), self._walks)

    def describe(self) -> str:
        graphs, links = len(self.file.starts) - 1, self.file.links
        return f"{graphs:,} graph(s) with {len(links):,} nodes and {len(links.values) // 2:,} edges"

    def fingerprint(self) -> str:
        return self.file.fingerprint()

    def open_feed(self) -> ResidentFeed:
        if self._walks:
            return WalkFeed(self.file.links, self._walks, self.device)
        return EditFeed(self.file.graphs(self.encoder.kinds), self.config.views, self.device)

    def evaluate(self, samples: int, board: Any) -> dict[str, float]:
        if not self._scored.labels:
            return {}
        from ...evaluation.folds import labelled_ids, score_folds

        if not labelled_ids(self._scored):
            return {}
        scores = score_folds(
            self.encoder, self._scored, self.device, self.config.seed % 2**32, min(samples, MOST_SCORED)
        )
        return {"accuracy": scores["accuracy"]}


class WalkTask(GraphTask):
    Config = WalkConfig
    unit = "nodes"
