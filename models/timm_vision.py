"""timm's image models."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import packed_vit
from .backbone import Backbone, Features
from .tokens import Crops, Patching, VisionTransformer, kept, masked

ANY_VIEW_SIZE = {"dynamic_img_size": True, "dynamic_img_pad": True}
LARGEST_STRIDE = 32


@contextmanager
def _unless_wrong_size() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, RuntimeError, ValueError):
        pass


class Timm(Backbone[Tensor]):
    net: Any

    def __init__(self, net: nn.Module, options: Mapping[str, Any]) -> None:
        super().__init__(net)
        size = options.get("img_size", self.net.pretrained_cfg.get("input_size", (3, 224, 224))[1:])
        self._own_size = (size, size) if isinstance(size, int) else tuple(size)
        self._normalises_maps = not self.family.startswith("Hiera")  # which refuses to

    def _maps(self, images: Tensor) -> list[Tensor]:
        """timm has no way to ask which sizes a network takes. Some need whole strides, and some their own size."""
        with _unless_wrong_size():
            return self._run(images, None)[1]
        with _unless_wrong_size():
            whole_strides = [math.ceil(side / LARGEST_STRIDE) * LARGEST_STRIDE for side in images.shape[2:]]
            return self._maps_at(whole_strides, images)
        return self._maps_at(self._own_size, images)

    def _maps_at(self, size: Sequence[int], images: Tensor) -> list[Tensor]:
        """The maps of the resized images, resized in turn so that they keep their strides."""
        _, maps = self._run(F.interpolate(images, size, mode="bilinear", antialias=True), None)
        resized = []
        for feature_map in maps:
            stride = size[0] / feature_map.shape[2]
            grid = [math.ceil(side / stride) for side in images.shape[2:]]
            resized.append(F.interpolate(feature_map, grid, mode="bilinear"))
        return resized

    def _pooled_and_tokens(self, inputs: Tensor) -> Features:
        states, (last,) = self._run(inputs, 1)
        return Features.of_map(self.net.forward_head(states), last)

    def _run(self, images: Tensor, stages: int | None) -> tuple[Tensor, list[Tensor]]:
        """What the head takes, and the maps of the last `stages`, or of all."""
        if hasattr(self.net, "forward_intermediates"):
            return self.net.forward_intermediates(images, indices=stages, norm=self._normalises_maps)
        states = self.net.forward_features(images)
        return states, [self._as_map(states)]

    def _as_map(self, states: Tensor) -> Tensor:
        if states.ndim == 4:
            return states.movedim(-1, 1) if getattr(self.net, "output_fmt", None) == "NHWC" else states
        side = int(states.shape[1] ** 0.5)  # networks that give only tokens take only squares
        return states[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))


class TimmViT(VisionTransformer, Timm):
    def __init__(self, net: nn.Module, options: Mapping[str, Any]) -> None:
        super().__init__(net, options)
        embedding = self.net.patch_embed
        self.patching = Patching(embedding.patch_size[0], embedding.patch_size[1], embedding.dynamic_img_pad)
        self.hook_into(embedding, rotary=getattr(net, "rope", None) is not None)
        self._can_pack = packed_vit.is_supported(net)

    @property
    def token_width(self) -> int:
        return self.net.embed_dim

    def _encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        states = self.net.forward_features(images)
        return self.net.forward_head(states), states

    def encode_crops(self, crops: Sequence[Crops]) -> list[Features]:
        if not self._can_pack:
            return super().encode_crops(crops)
        net = self.net
        reads_class_token = net.global_pool == "token"
        first_only = [reads_class_token and not each.needs_tokens for each in crops]
        last_states = packed_vit.run_blocks(net.blocks, [self._embed(each) for each in crops], first_only)
        features = []
        for each, states in zip(crops, map(net.norm, last_states), strict=True):
            tokens = states[:, net.num_prefix_tokens :]
            features.append(Features(net.forward_head(states), tokens, self.patching.grid(each.images)))
        return features

    def _embed(self, crops: Crops) -> Tensor:
        """What the first block takes."""
        self._check_edits(crops.images, crops.keep, crops.mask)
        patches = self.net.patch_embed(self.front(crops.images))
        if crops.mask is not None:
            patches = masked(patches, crops.mask, self._mask_token_in_use())
        tokens = self.net._pos_embed(patches)
        if crops.keep is not None:
            tokens = kept(tokens, crops.keep, self.patching.count(crops.images))
        return self.net.norm_pre(tokens)


def wrap(net: nn.Module, options: Mapping[str, Any]) -> Timm:
    from timm.layers import PatchEmbed
    from timm.models import Eva
    from timm.models import VisionTransformer as PlainViT

    # A convolutional stem would show a hidden patch to its neighbours.
    is_plain_vit = isinstance(net, PlainViT | Eva) and type(net.patch_embed) is PatchEmbed
    drops_patches = bool(options.get("patch_drop_rate"))
    return TimmViT(net, options) if is_plain_vit and not drops_patches else Timm(net, options)


def create(
    name: str, channels: int, size: int, given: Mapping[str, Any], **loading: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """The model without its classifier, and the arguments that it took. ViTs are made to accept any view size."""
    import timm

    create_model: Any = partial(timm.create_model, name, num_classes=0, in_chans=channels, **loading)
    for own in ({"img_size": size, **ANY_VIEW_SIZE}, {"img_size": size}):
        options = {**own, **given}
        with suppress(TypeError):  # timm has no way to ask which arguments a family takes
            return create_model(**options), options
    return create_model(**given), dict(given)


def check_options(net: nn.Module, name: str, options: Mapping[str, Any]) -> None:
    """Some families, such as Swin, take any argument and ignore the ones that they do not know."""
    import timm

    classes = [kind for kind in type(net).__mro__ if kind.__module__.startswith("timm.")]
    known = {key for kind in classes for key in inspect.signature(kind).parameters}
    unknown = [key for key in options if key not in known]
    if not unknown:
        return
    try:
        timm.create_model(name, num_classes=0, not_an_argument=True)
    except TypeError:
        return  # this family complains by itself, so it has used them
    raise TypeError(f"{type(net).__name__} has no argument {unknown[0]!r}")
