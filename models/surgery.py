"""Changing a built network from outside."""

from collections.abc import Callable
from functools import cache

import torch
from torch import nn


def replace_layers[Layer: nn.Module](
    network: nn.Module, kind: type[Layer], replacement: Callable[[Layer], nn.Module]
) -> None:
    """Replace each outermost layer of this kind. One that is used in two places gets one replacement."""
    replace_once = cache(replacement)

    def visit(parent: nn.Module) -> None:
        for name, child in list(parent._modules.items()):
            if isinstance(child, kind):
                setattr(parent, name, replace_once(child))
            elif child is not None:
                visit(child)

    visit(network)


def use_channels_last(network: nn.Module) -> None:
    """The layout of the views, in which convolutions train fastest."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
