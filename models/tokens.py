"""Keeping and masking the tokens of another library's vision transformer, through hooks on its layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.errors import UserError
from .backbone import Backbone, Features


class Patching(NamedTuple):
    """How a network cuts an image into patches."""

    height: int
    width: int
    pads: bool = False  # a side that is no multiple of the patch is padded, and not cut

    def grid(self, images: Tensor) -> tuple[int, int]:
        """The rows and columns of patches."""
        height, width = images.shape[2:]
        if self.pads:
            return -(-height // self.height), -(-width // self.width)
        return height // self.height, width // self.width

    def count(self, images: Tensor) -> int:
        rows, columns = self.grid(images)
        return rows * columns

    def cut(self, images: Tensor) -> Tensor:
        """(images, patches, the values of a patch): the pixels that the network makes each token of."""
        rows, columns = self.grid(images)
        margins = 0, columns * self.width - images.shape[3], 0, rows * self.height - images.shape[2]
        pixels = F.pad(images, margins) if any(margins) else images
        return (
            pixels.unflatten(3, (columns, -1))
            .unflatten(2, (rows, -1))
            .permute(0, 2, 4, 3, 5, 1)
            .flatten(3)
            .flatten(1, 2)
        )

    def join(self, patches: Tensor, like: Tensor) -> Tensor:
        """The images that `cut` made these patches of."""
        cells = patches.unflatten(2, (self.height, self.width, -1)).unflatten(1, self.grid(like))
        return cells.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)[..., : like.shape[2], : like.shape[3]]


class Crops(NamedTuple):
    """Images of one size, and what is asked of their tokens. `Backbone.features` explains `keep` and `mask`."""

    images: Tensor
    keep: Tensor | None = None
    mask: Tensor | None = None
    needs_tokens: bool = False  # otherwise, their features may hold the pooled ones alone


def masked(patches: Tensor, mask: Tensor, token: Tensor | None) -> Tensor:
    """Embedded patches, channels last, with the token in place of some. Without a token, they become zero."""
    replacement = 0.0 if token is None else token.flatten().to(patches.dtype)
    return torch.where(mask.reshape(*patches.shape[:-1], 1), replacement, patches)


def kept(tokens: Tensor, keep: Tensor, patches: int) -> Tensor:
    """Class and register tokens come before the `patches`, and always stay."""
    prefix, rest = tokens.split([tokens.shape[1] - patches, patches], 1)
    return torch.cat([prefix, rows_of_each(rest, keep)], 1)


def rows_of_each(tokens: Tensor, positions: Tensor) -> Tensor:
    """(samples, chosen, channels), from each sample's own (samples, chosen) positions.

    Copying whole rows is several times as fast as `gather`, which looks up each value.
    """
    starts = torch.arange(len(tokens), device=tokens.device)[:, None] * tokens.shape[1]
    return tokens.flatten(0, 1).index_select(0, (starts + positions).flatten()).unflatten(0, positions.shape)


class TokenEdits:
    """The edits of the pass in progress, and the hooks that make them.

    The hooks stay in place between passes, as `torch.compile` does not notice hooks that come and go.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.keep: Tensor | None = None
        self.mask: Tensor | None = None
        self.mask_token: Tensor | None = None
        self.patches = 0

    def mask_patches(self, layer: nn.Module, inputs: object, patches: Tensor) -> Tensor:
        """After the patches are embedded, and before positions are added."""
        if self.mask is None:
            return patches
        is_map = isinstance(layer, nn.Conv2d)
        if is_map:
            patches = patches.movedim(1, -1)
        patches = masked(patches, self.mask, self.mask_token)
        return patches.movedim(-1, 1) if is_map else patches

    def keep_tokens(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Before the first block."""
        if self.keep is None:
            return inputs
        return kept(inputs[0], self.keep, self.patches), *inputs[1:]

    def keep_rotations(
        self, layer: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """Before each block of a rotary ViT, which timm gives `rope`, and transformers a cosine and a sine."""
        if self.keep is not None and named.get("rope") is not None:
            named = named | {"rope": _kept_rows(named["rope"], self.keep)}
        if self.keep is not None and "position_embeddings" in named:
            waves = tuple(_kept_rows(wave, self.keep) for wave in named["position_embeddings"])
            named = named | {"position_embeddings": waves}
        return inputs, named


def _kept_rows(rotations: Tensor, keep: Tensor) -> Tensor:
    """(samples, heads or 1, kept, channels), from (tokens, channels) or (heads, tokens, channels)."""
    return rotations.reshape(-1, *rotations.shape[-2:])[:, keep].transpose(0, 1)


class VisionTransformer(Backbone[Tensor]):
    """A network whose blocks take one token for each patch, in any order."""

    patching: Patching

    def hook_into(self, patch_layer: nn.Module, rotary: bool) -> None:
        self._edits = TokenEdits()
        patch_layer.register_forward_hook(self._edits.mask_patches)
        for number, block in enumerate(self.blocks):
            if number == 0:
                block.register_forward_pre_hook(self._edits.keep_tokens)
            if rotary:
                block.register_forward_pre_hook(self._edits.keep_rotations, with_kwargs=True)

    @property
    def blocks(self) -> list[nn.Module]:
        """The layers' names differ between families and between a library's versions, but their order does not."""
        return list(next(layer for layer in self.net.modules() if isinstance(layer, nn.ModuleList | nn.Sequential)))

    @property
    def patch_layer(self) -> nn.Conv2d:
        return next(layer for layer in self.net.modules() if isinstance(layer, nn.Conv2d))

    def encode_crops(self, crops: Sequence[Crops]) -> list[Features]:
        """The features of several stacks of crops, in as few passes as this network can take."""
        return [self.features(each.images, each.keep, each.mask) for each in crops]

    def _encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled features, and the last states of all tokens."""
        raise NotImplementedError

    def _own_mask_token(self) -> nn.Parameter | None:
        return None

    def learn_mask_token(self) -> None:
        own = self._own_mask_token()
        if own is not None:
            own.requires_grad_()
        elif self.mask_token is None:
            self.mask_token = nn.Parameter(next(self.net.parameters()).new_zeros(self.token_width))
        self.has_unused_parameters = True  # in a step that masks nothing

    @property
    def token_width(self) -> int:
        raise NotImplementedError

    def _pooled_and_tokens(self, inputs: Tensor) -> Features:
        return self._edited_features(inputs, None, None)

    def _edited_features(self, inputs: Tensor, keep: Tensor | None, mask: Tensor | None) -> Features:
        self._check_edits(inputs, keep, mask)
        patches = self.patching.count(inputs)
        edits = self._edits
        edits.keep = keep
        edits.mask = mask
        edits.mask_token = self._mask_token_in_use()
        edits.patches = patches
        try:
            pooled, states = self._encode(inputs)
        finally:
            edits.clear()
        count = patches if keep is None else keep.shape[1]
        return Features(pooled, states[:, states.shape[1] - count :], self.patching.grid(inputs))

    def _mask_token_in_use(self) -> Tensor | None:
        return self._own_mask_token() if self.mask_token is None else self.mask_token

    def _check_edits(self, inputs: Tensor, keep: Tensor | None, mask: Tensor | None) -> None:
        patches = self.patching.count(inputs)
        if mask is not None and (mask.shape != (len(inputs), patches) or mask.dtype != torch.bool):
            raise UserError(f"`mask` must be booleans of the shape ({len(inputs)}, {patches}): one for each patch.")
        if keep is not None and (keep.ndim != 2 or len(keep) != len(inputs) or keep.dtype != torch.long):
            raise UserError(f"`keep` must be {len(inputs)} rows of int64 positions: one row for each image.")


def as_vision_transformer(backbone: Backbone) -> VisionTransformer:
    if not isinstance(backbone, VisionTransformer):
        raise backbone.cannot_edit_tokens()
    return backbone
