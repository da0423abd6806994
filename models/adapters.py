"""Low-rank adapters (LoRA) on a vision transformer, which stays a plain model of its own library throughout.

An adapted layer's weight always holds the merged result, start + up @ down. So scoring, saving and reading a
checkpoint need no knowledge of adapters. A hook lets the gradient reach `up` and `down`, and changes no value.
"""

import re
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .tokens import VisionTransformer

ATTENTION = re.compile("attn|attention")  # in the names of timm's and of transformers' layers
# A run builds its method again when it lowers its batch size. The new adapters then replace the old ones.
_hooks: WeakKeyDictionary[nn.Linear, RemovableHandle] = WeakKeyDictionary()


class LowRankAdapter(nn.Module):
    start: Tensor

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.register_buffer("start", layer.weight.detach().clone())
        self.down = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))
        if layer in _hooks:
            _hooks[layer].remove()
        _hooks[layer] = layer.register_forward_hook(self._join_graph)

    def _join_graph(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        # The layer's merged weight already passes the whole gradient on to the input.
        update = F.linear(F.linear(inputs[0].detach(), self.down), self.up)
        return output + (update - update.detach())

    def merged(self) -> Tensor:
        return torch.addmm(self.start, self.up, self.down)


class Adapters(nn.Module):
    """Freezes a ViT, except for its last `whole_blocks`, and gives the attention of the blocks below them adapters.

    The norms of all these blocks learn too, as in ExPLoRA (Khanna et al. 2024). The first `frozen_share` of the
    blocks stays as it is, which ends the backward pass early.
    """

    def __init__(self, backbone: VisionTransformer, rank: int, whole_blocks: int, frozen_share: float) -> None:
        super().__init__()
        net = backbone.net
        blocks = backbone.blocks
        first_whole = max(len(blocks) - whole_blocks, 0)
        first_adapted = min(int(frozen_share * len(blocks)), first_whole)

        net.requires_grad_(False)
        layers = list(net.modules())
        for layer in layers[layers.index(blocks[first_adapted]) :]:
            if isinstance(layer, nn.LayerNorm):
                layer.requires_grad_()
        for block in blocks[first_whole:]:
            block.requires_grad_()

        # A plain list, as the backbone owns these layers.
        self._layers = [layer for block in blocks[first_adapted:first_whole] for layer in _attention_layers(block)]
        self.each = nn.ModuleList(LowRankAdapter(layer, rank) for layer in self._layers)
        # EVA reads a layer's weight without calling the layer, so its hook never runs.
        backbone.has_unused_parameters = True
        self._rank = rank
        self._learning = sum(each.numel() for each in (*self.parameters(), *net.parameters()) if each.requires_grad)

    def describe(self) -> str:
        return f"{self._learning:,} weights learn, with adapters of rank {self._rank} that are saved merged."

    @torch.no_grad()
    def merge(self) -> None:
        """Write the adapters into their layers' weights. Call this after every update."""
        for layer, adapter in zip(self._layers, self.each, strict=True):
            assert isinstance(adapter, LowRankAdapter)
            layer.weight.copy_(adapter.merged())


def _attention_layers(block: nn.Module) -> list[nn.Linear]:
    return [layer for name, layer in block.named_modules() if isinstance(layer, nn.Linear) and ATTENTION.search(name)]
