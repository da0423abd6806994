"""Graphs: whole ones under edits, for GraphCL, or the surroundings of nodes, for GCC."""

from functools import cache
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import nn

from ...common.errors import UserError
from ...evaluation.folds import Folds
from ...models.encoders.graphs import GinShape, GraphEncoder, load_graph_encoder
from ...pipelines.graphs.edits import EditFeed, GraphEdits
from ...pipelines.graphs.files import read_graphs
from ...pipelines.graphs.walks import WalkFeed, Walks
from ...pipelines.resident import ResidentFeed
from ..config import Names
from .resident import ResidentConfig, ResidentTask

MOST_SCORED = 2000  # during a run; the SVMs take time in the square of it


class _GinConfig(ResidentConfig):
    backbone: Literal["gin"] = "gin"
    """The only network for graphs."""
    gin: GinShape = GinShape()
    """The size of the network."""
    labels: Path | None = None
    """A table of ids and labels, for scoring. They are those of --val, where there is one."""
    columns: Names = ()
    """The two columns of an edge list, by heading or number. By default they are found."""


class GraphConfig(_GinConfig):
    views: GraphEdits = GraphEdits()
    """The edits that make a graph's second view."""


class WalkConfig(_GinConfig):
    views: Walks = Walks()
    """The random walks that make a node's views."""


class GraphTask(ResidentTask[GraphConfig | WalkConfig]):
    Config: ClassVar[type[_GinConfig]] = GraphConfig
    samples_are = "graphs"
    encoder: GraphEncoder

    def __init__(
        self, config: GraphConfig | WalkConfig, device: torch.device, dtype: torch.dtype, network: nn.Module | None
    ) -> None:
        super().__init__(config, device, dtype, network)
        if config.backbone_options:
            raise UserError("backbone_options is for images and text. Set the keys under `gin` instead.")
        self.file = read_graphs(config.data, None if config.val else config.labels, config.columns)
        self._scored = read_graphs(config.val, config.labels, config.columns) if config.val else self.file
        self.accounts = [self.file.account, self._scored.account] if config.val else [self.file.account]
        self._walks = config.views if isinstance(config.views, Walks) else None
        if self.file.is_one_graph and not self._walks:
            raise UserError(
                f"{self.file.path} holds one graph, and GraphCL compares many. "
                "Add a column headed 'graph', or train gcc-base on its nodes."
            )
        if self._walks and not len(self.file.links.values):
            raise UserError(f"{self.file.path} has no edge between two different nodes.")
        self.samples = len(self.file.links if self._walks else self.file.names)
        self.views = (1, 1)
        if config.weights:
            self.encoder = load_graph_encoder(config.weights)
            if self.encoder.walks != self._walks:
                raise UserError(f"{config.weights} was trained by another method, or with other walks.")
            self.backbone.pretrained = True
        else:
            self.encoder = GraphEncoder.untrained(config.gin, [] if self._walks else self.file.kinds(), self._walks)
        self.encoder.columns = self.file.columns
        self.encoder.check(self._scored)
        self._folds = cache(lambda most: Folds(self._scored, config.seed, most))
        if self._scored.labels:
            folds = self._folds(MOST_SCORED)
            self.accounts.append(folds.shortage or folds.describe())

    def summary(self) -> str:
        graphs = len(self.file.starts) - 1
        links = self.file.links
        return f"{graphs:,} graph(s) with {len(links):,} nodes and {len(links.values) // 2:,} edges"

    def fingerprint(self) -> str:
        return self.file.fingerprint()

    def open_feed(self) -> ResidentFeed:
        if self._walks:
            return WalkFeed(self.file.links, self._walks, self.device)
        assert isinstance(self.config.views, GraphEdits)
        return EditFeed(self.file.graphs(self.encoder.kinds), self.config.views, self.device)

    def evaluate(self, samples: int, board: object) -> dict[str, float]:
        folds = self._folds(min(samples, MOST_SCORED))
        if folds.shortage:
            return {}
        scores = folds.score(self.encoder, self.device)
        accuracy = {name: value for name, value in scores.items() if name.startswith("accuracy")}
        return accuracy | {"degree_accuracy": folds.degree_baseline["accuracy"]}


class WalkTask(GraphTask):
    Config = WalkConfig
    samples_are = "nodes"
