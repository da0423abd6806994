"""The interface through which methods and evaluation see any network."""

import copy
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from ..common.errors import UserError

Inputs = TypeVar("Inputs", default=Any)  # a tensor of images, `Sentences`, or a batch of graphs


class Features(NamedTuple):
    """What one pass gives."""

    pooled: Tensor  # (samples, width)
    # Of images: (samples, tokens, channels), row by row or in the order of `keep`, without class or register tokens.
    # Of text: (tokens, channels), the tokens that are to be predicted.
    tokens: Tensor
    grid: tuple[int, int]  # the rows and columns of all tokens, kept or not

    @classmethod
    def of_map(cls, pooled: Tensor, feature_map: Tensor) -> "Features":
        rows, columns = feature_map.shape[2:]
        return cls(pooled, feature_map.movedim(1, -1).flatten(1, 2), (rows, columns))


def average_pool(feature_map: Tensor) -> Tensor:
    # Pooling in this order keeps the gradient channels-last, which the layers below then need not convert.
    return feature_map.movedim(1, -1).flatten(1, -2).mean(1)


def momentum_copy[Network: nn.Module](network: Network) -> Network:
    """An EMA copy: it gets no gradients, and is moved by `methods.ops.momentum_update`."""
    return copy.deepcopy(network).requires_grad_(False)


class Backbone(nn.Module, Generic[Inputs]):
    """Wraps `net`, whose weights keep the names that its own library gives them."""

    width: int  # of the pooled features
    front: nn.Module  # a fixed change to the input, such as edges in place of colours
    mask_token: nn.Parameter | None  # only after `learn_mask_token`, and only if `net` has none of its own
    pretrained = False
    # Whether a loss on the pooled features alone, or on the tokens alone, leaves a parameter without a gradient.
    has_unused_parameters = False

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.front = nn.Identity()
        self.register_parameter("mask_token", None)

    @property
    def family(self) -> str:
        return type(self.net).__name__

    def forward(self, inputs: Inputs | tuple[Inputs, ...], spatial: bool = False) -> Tensor:
        """The pooled features, or with `spatial` the last map of an image.

        Given a tuple, such as a batch's `stacks`, it gives their rows one after another.
        """
        return self._forward_stacks(inputs if type(inputs) is tuple else (inputs,), spatial)

    def _forward_stacks(self, stacks: Sequence[Any], spatial: bool) -> Tensor:
        outputs = [self._forward_stack(stack, spatial) for stack in stacks]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _forward_stack(self, inputs: Inputs, spatial: bool) -> Tensor:
        return self.maps(inputs)[-1] if spatial else self.pooled(inputs)

    def features(self, inputs: Inputs, keep: Tensor | None = None, mask: Tensor | None = None) -> Features:
        """The pooled features and the tokens, from one pass.

        A vision transformer also takes `keep`, the (samples, kept) positions of the only tokens to encode, and `mask`,
        (samples, tokens) booleans that are true where the mask token replaces a patch.
        """
        if keep is None and mask is None:
            return self._pooled_and_tokens(self.front(inputs))
        return self._edited_features(self.front(inputs), keep, mask)

    def multi_crop_features(self, stacks: Sequence[Inputs], mask: Tensor | None = None) -> Features:
        """The pooled features of all stacks, and the tokens of the first, to which the `mask` applies."""
        first = self.features(stacks[0], mask=mask)
        others = [self._forward_stack(stack, spatial=False) for stack in stacks[1:]]
        return first._replace(pooled=torch.cat([first.pooled, *others]))

    def learn_mask_token(self) -> None:
        """Train the mask token, which is otherwise fixed. A method that masks calls this before it copies a teacher."""
        raise self.cannot_edit_tokens()

    def pooled(self, inputs: Inputs) -> Tensor:
        """(samples, width)."""
        return self._pooled(self.front(inputs))

    def maps(self, images: Inputs) -> list[Tensor]:
        """Each stage's (images, channels, height, width) output, from the input towards the top."""
        return self._maps(self.front(images))

    def _pooled(self, inputs: Inputs) -> Tensor:
        features = self.net(inputs)
        return average_pool(features) if features.ndim > 2 else features

    def _maps(self, images: Inputs) -> list[Tensor]:
        feature_map = self.net(images)
        return [feature_map if feature_map.ndim > 2 else feature_map[..., None, None]]

    def _pooled_and_tokens(self, inputs: Inputs) -> Features:
        last = self._maps(inputs)[-1]
        return Features.of_map(average_pool(last), last)

    def _edited_features(self, inputs: Inputs, keep: Tensor | None, mask: Tensor | None) -> Features:
        raise self.cannot_edit_tokens()

    def cannot_edit_tokens(self) -> UserError:
        return UserError(
            f"{self.family} cannot keep or mask tokens. Use a plain vision transformer, such as vit_small_patch16_224."
        )
