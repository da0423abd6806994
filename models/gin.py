"""Graph isomorphism networks (Xu et al. 2019), as GraphCL and GCC each set them up. They take `Graphs`."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..pipelines.graphs.graphs import Graphs
from .backbone import Backbone
from .heads import xavier

HIGHEST_DEGREE = 512
DEGREE_WIDTH = 16


def _pooled_layers(layers: nn.ModuleList, states: Tensor, graphs: Graphs) -> Iterator[Tensor]:
    """Each layer's states, summed over each graph's nodes."""
    for layer in layers:
        states = layer(states + graphs.adjacency @ states)
        yield graphs.pooling @ states


class _Joined(nn.Module):
    """GraphCL's: the layers' sums, side by side."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(before, width), nn.ReLU(True), nn.Linear(width, width), nn.ReLU(True), nn.BatchNorm1d(width)
            )
            for before in (inputs, *[width] * (depth - 1))
        )
        xavier(self)

    def forward(self, graphs: Graphs) -> Tensor:
        inputs = graphs.features.to(next(self.parameters()).dtype)
        return torch.cat(list(_pooled_layers(self.layers, inputs, graphs)), 1)


class _Structural(nn.Module):
    """GCC's: it also sees each node's degree, and adds up a read-out of the input and of every layer."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        widths = [inputs + DEGREE_WIDTH, *[width] * depth]
        self.degrees = nn.Embedding(HIGHEST_DEGREE + 1, DEGREE_WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(
                *(nn.Linear(before, width), nn.BatchNorm1d(width), nn.ReLU(True)),
                *(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(True), nn.BatchNorm1d(width), nn.ReLU(True)),
            )
            for before in widths[:-1]
        )
        self.read_outs = nn.ModuleList(nn.Sequential(nn.Linear(before, width), nn.Dropout(0.5)) for before in widths)

    def forward(self, graphs: Graphs) -> Tensor:
        degrees = self.degrees(graphs.links.counts.clamp_max(HIGHEST_DEGREE))
        inputs = torch.cat([graphs.features.to(degrees.dtype), degrees], 1)
        sums = [graphs.pooling @ inputs, *_pooled_layers(self.layers, inputs, graphs)]
        outputs = [read_out(each) for read_out, each in zip(self.read_outs, sums, strict=True)]
        return nn.functional.normalize(torch.stack(outputs).sum(0))


def build_gin(structural: bool, inputs: int, width: int, depth: int) -> Backbone[Graphs]:
    network = _Structural if structural else _Joined
    backbone = Backbone[Graphs](network(inputs, width, depth))
    backbone.width = width if structural else width * depth
    return backbone
