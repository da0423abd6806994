"""Keeping and masking the tokens of another library's vision transformer, through hooks on its layers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..common.errors import UserError
from .backbone import Backbone, Features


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
        token = 0.0 if self.mask_token is None else self.mask_token.flatten().to(patches.dtype)
        patches = torch.where(self.mask.reshape(*patches.shape[:-1], 1), token, patches)
        return patches.movedim(-1, 1) if is_map else patches

    def keep_tokens(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Before the first block. Class and register tokens come first, and always stay."""
        if self.keep is None:
            return inputs
        tokens = inputs[0]
        kept = tokens[:, -self.patches :].take_along_dim(self.keep[..., None], 1)
        return torch.cat([tokens[:, : -self.patches], kept], 1), *inputs[1:]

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

    def hook_into(self, patch_layer: nn.Module, blocks: Iterable[nn.Module], rotary: bool) -> None:
        self._edits = TokenEdits()
        patch_layer.register_forward_hook(self._edits.mask_patches)
        for number, block in enumerate(blocks):
            if number == 0:
                block.register_forward_pre_hook(self._edits.keep_tokens)
            if rotary:
                block.register_forward_pre_hook(self._edits.keep_rotations, with_kwargs=True)

    def grid(self, images: Tensor) -> tuple[int, int]:
        """The rows and columns of patches."""
        raise NotImplementedError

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
        rows, columns = self.grid(inputs)
        patches = rows * columns
        if mask is not None and (mask.shape != (len(inputs), patches) or mask.dtype != torch.bool):
            raise UserError(f"`mask` must be booleans of the shape ({len(inputs)}, {patches}): one for each patch.")
        if keep is not None and (keep.ndim != 2 or len(keep) != len(inputs) or keep.dtype != torch.long):
            raise UserError(f"`keep` must be {len(inputs)} rows of int64 positions: one row for each image.")
        edits = self._edits
        edits.keep = keep
        edits.mask = mask
        edits.mask_token = self._own_mask_token() if self.mask_token is None else self.mask_token
        edits.patches = patches
        try:
            pooled, states = self._encode(inputs)
        finally:
            edits.clear()
        count = patches if keep is None else keep.shape[1]
        return Features(pooled, states[:, states.shape[1] - count :], (rows, columns))
