"""Projection and prediction heads."""

from itertools import pairwise

import torch
from torch import nn


def mlp(*widths: int, norm: bool = True, bias: bool = False, last_bias: bool = False) -> nn.Sequential:
    """Linear, batch norm and ReLU for each hidden width, then a last Linear."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers += [nn.Linear(before, after, bias), *([nn.BatchNorm1d(after)] if norm else []), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1], last_bias))


def small_weights(head: nn.Module, std: float = 0.01) -> nn.Module:
    for layer in head.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return head


def xavier(network: nn.Module) -> nn.Module:
    """A convolution, such as a patch embedding, counts as a matrix."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            matrix = nn.init.xavier_uniform_(torch.empty_like(layer.weight).flatten(1))
            layer.weight.data.copy_(matrix.view(layer.weight.shape))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network
