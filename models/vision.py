"""Image backbones by name: the small net, torchvision's ResNets, timm's models and Hugging Face's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..common.errors import UserError
from . import hugging_face, timm_vision, transformers_vision
from .backbone import Backbone, average_pool
from .networks import SMALL_WIDTHS, build_network
from .transformers_vision import ImagePooling
from .unused import has_unused_parameters, without_saved_tensors

TORCHVISION_RESNET = re.compile(
    r"(resnet(?:18|34|50|101|152)|resnext50_32x4d|resnext101_(?:32x8d|64x4d)|wide_resnet(?:50|101)_2)(-cifar)?"
)
TIMM = "timm:"
TRANSFORMERS = "transformers:"
CUSTOM = "custom"
# timm's ViT, cut down for views of about 32 px.
SMALL_VITS: dict[str, dict[str, Any]] = {
    "small-vit": {"patch_size": 8, "embed_dim": 128, "depth": 4, "num_heads": 4, "mlp_ratio": 2},
    "vit-tiny-cifar": {"patch_size": 4},
}
# Arguments that viewmill sets itself, or that would load other weights.
RESERVED = re.compile(r"num_classes|in_chans|features_only|weights|checkpoint_path|pretrained.*")


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again without a download."""

    name: str
    channels: int = 3
    options: dict[str, Any] = field(default_factory=dict)  # timm's or torchvision's arguments, or a transformers config
    pooling: ImagePooling | None = None  # of a transformers model

    def with_options(self, options: Mapping[str, Any]) -> "Architecture":
        if self.name.startswith(TRANSFORMERS):
            return replace(self, options=hugging_face.overridden(self.options, options))
        return replace(self, options={**self.options, **options})


class Convolutional(Backbone[Tensor]):
    def _pooled(self, inputs: Tensor) -> Tensor:
        return average_pool(self._maps(inputs)[-1])


class SmallNet(Convolutional):
    net: nn.Sequential

    @property
    def family(self) -> str:
        return "The backbone `small`"

    def _maps(self, images: Tensor) -> list[Tensor]:
        return _each_output(list(self.net)[: len(SMALL_WIDTHS)], images)


class ResNet(Convolutional):
    net: Any

    def _maps(self, images: Tensor) -> list[Tensor]:
        net = self.net
        stem = net.maxpool(net.relu(net.bn1(net.conv1(images))))
        return _each_output([net.layer1, net.layer2, net.layer3, net.layer4], stem)


def _each_output(stages: Iterable[nn.Module], values: Tensor) -> list[Tensor]:
    outputs = []
    for stage in stages:
        values = stage(values)
        outputs.append(values)
    return outputs


def choose_architecture(name: str, channels: int, size: int, options: Mapping[str, Any]) -> Architecture:
    if name == "small" or TORCHVISION_RESNET.fullmatch(name):
        return Architecture(name, channels, dict(options))
    if name in SMALL_VITS:
        return choose_architecture("vit_tiny_patch16_224", channels, size, {**SMALL_VITS[name], **options})
    import timm

    name = name.removeprefix(TIMM)
    if not timm.is_model(name):
        raise UserError(
            f"Unknown backbone {name!r}. Use small, small-vit, a torchvision ResNet such as resnet50 or "
            "resnet18-cifar, or a timm model such as vit_small_patch16_224."
        )
    refuse_reserved(options)
    with torch.random.fork_rng(devices=[]):
        _, taken = timm_vision.create(name, channels, size, options)
    return Architecture(TIMM + name, channels, taken)


def refuse_reserved(options: Mapping[str, Any]) -> None:
    for key in options:
        if RESERVED.fullmatch(key):
            raise UserError(f"backbone_options cannot set {key}. viewmill sets it from --data and --weights.")


def build(architecture: Architecture) -> Backbone[Tensor]:
    """A backbone with fresh weights."""
    name = architecture.name
    options = architecture.options
    if name.startswith(TRANSFORMERS):
        return transformers_vision.wrap(hugging_face.from_options(options), architecture.pooling)
    refuse_reserved(options)
    if name.startswith(TIMM):
        return timm_vision.wrap(build_network("timm", name.removeprefix(TIMM), architecture.channels, options), options)
    if name == "small":
        return SmallNet(build_network("torchvision", name, architecture.channels, options))
    if TORCHVISION_RESNET.fullmatch(name):
        return ResNet(build_network("torchvision", name, architecture.channels, options))
    raise UserError("These weights belong to your own network. Pass it: viewmill.api.load_backbone(run, network).")


def measure_width(backbone: Backbone[Tensor], channels: int, sizes: Iterable[int]) -> None:
    """Set `width`, and find out now whether the backbone takes every view size."""
    backbone.eval()
    widths = set()
    for size in sizes:
        try:
            with torch.no_grad():
                backbone.width = backbone(torch.zeros(1, channels, size, size)).shape[1]
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise UserError(f"The backbone cannot take {channels}-channel views of {size} px. {error}") from error
        widths.add(backbone.width)
    if len(widths) > 1:
        raise UserError("The backbone's number of features depends on the view's size. End it with a pooling layer.")
    backbone.train()


def find_unused_parameters(backbone: Backbone[Tensor], channels: int, size: int) -> None:
    """Set `has_unused_parameters`. A method may read the pooled features alone, or the last map alone."""
    blank = torch.zeros(1, channels, size, size)
    backbone.eval()
    with without_saved_tensors():
        outputs = [backbone(blank), backbone(blank, spatial=True)]
    backbone.has_unused_parameters = has_unused_parameters(backbone, outputs)
    backbone.train()
