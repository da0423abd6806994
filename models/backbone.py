"""The interface through which methods and evaluation see any network."""

import copy
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from ..common.errors import UserError

Network = TypeVar("Network", bound=nn.Module)


class Features(NamedTuple):
    """What one pass gives."""

    pooled: Tensor  # (samples, width)
    tokens: Tensor  # (samples, tokens, channels), row by row, without class or register tokens
    grid: tuple[int, int]  # the rows and columns of all tokens, kept or not


def average_pool(feature_map: Tensor) -> Tensor:
    # Pooling in this order keeps the gradient channels-last, which the layers below then need not convert.
    return feature_map.movedim(1, -1).flatten(1, -2).mean(1)


def momentum_copy(network: Network) -> Network:
    """An EMA copy: it gets no gradients, and is moved by `methods.ops.momentum_update`."""
    return copy.deepcopy(network).requires_grad_(False)


class Backbone(nn.Module):
    """Wraps `net`, whose weights keep the names that its own library gives them."""

    width: int  # of the pooled features
    front: nn.Module  # a fixed change to the input, such as edges in place of colours
    pretrained = False

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.front = nn.Identity()

    def forward(self, inputs: Any, spatial: bool = False) -> Tensor:
        """The pooled features, or with `spatial` the last map."""
        return self.maps(inputs)[-1] if spatial else self.pooled(inputs)

    def features(self, inputs: Any, keep: Tensor | None = None, mask: Tensor | None = None) -> Features:
        """`keep` is (samples, kept) positions of the only tokens to encode. `mask` is (samples, tokens) booleans."""
        if keep is not None or mask is not None:
            raise UserError(f"{type(self.net).__name__} cannot keep or mask tokens. Use a vision transformer.")
        last = self.maps(inputs)[-1]
        return Features(average_pool(last), last.movedim(1, -1).flatten(1, 2), (last.shape[2], last.shape[3]))

    def pooled(self, inputs: Any) -> Tensor:
        """(samples, width)."""
        return self._pooled(self.front(inputs))

    def maps(self, images: Tensor) -> list[Tensor]:
        """Each stage's (images, channels, height, width) output, from the input towards the top."""
        return self._maps(self.front(images))

    def _pooled(self, inputs: Any) -> Tensor:
        features = self.net(inputs)
        return average_pool(features) if features.ndim > 2 else features

    def _maps(self, images: Tensor) -> list[Tensor]:
        feature_map = self.net(images)
        return [feature_map if feature_map.ndim > 2 else feature_map[..., None, None]]
