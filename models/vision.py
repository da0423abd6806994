"""Image backbones by name: the small net, torchvision's ResNets, timm's models and Hugging Face's."""

import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..common.errors import UserError
from . import hugging_face
from .backbone import Backbone, average_pool
from .networks import SMALL_WIDTHS, build_network

TORCHVISION_RESNET = re.compile(
    r"(resnet(?:18|34|50|101|152)|resnext50_32x4d|resnext101_(?:32x8d|64x4d)|wide_resnet(?:50|101)_2)(-cifar)?"
)
TIMM, TRANSFORMERS, CUSTOM = "timm:", "transformers:", "custom"


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again without a download."""

    name: str
    channels: int = 3
    options: dict[str, Any] = field(default_factory=dict)  # timm's arguments, or a transformers config


class Convolutional(Backbone):
    def _pooled(self, inputs: Tensor) -> Tensor:
        return average_pool(self._maps(inputs)[-1])


class SmallNet(Convolutional):
    net: nn.Sequential

    def _maps(self, images: Tensor) -> list[Tensor]:
        return _each_output(list(self.net)[: len(SMALL_WIDTHS)], images)


class ResNet(Convolutional):
    net: Any

    def _maps(self, images: Tensor) -> list[Tensor]:
        net = self.net
        stem = net.maxpool(net.relu(net.bn1(net.conv1(images))))
        return _each_output([net.layer1, net.layer2, net.layer3, net.layer4], stem)


class Timm(Backbone):
    net: Any

    def _maps(self, images: Tensor) -> list[Tensor]:
        if not hasattr(self.net, "forward_intermediates"):
            return [self.net.forward_features(images)]
        return self.net.forward_intermediates(images, intermediates_only=True, norm=True)


class Transformers(Backbone):
    """Features are the class token where there is one, and otherwise the pooled last map."""

    net: Any

    def _run(self, images: Tensor, **options: bool) -> Any:
        fixed_positions = "interpolate_pos_encoding" in inspect.signature(self.net.forward).parameters
        return self.net(images, **options, **({"interpolate_pos_encoding": True} if fixed_positions else {}))

    def _pooled(self, inputs: Tensor) -> Tensor:
        states = self._run(inputs).last_hidden_state
        return average_pool(states) if states.ndim == 4 else states[:, 0]

    def _maps(self, images: Tensor) -> list[Tensor]:
        output = self._run(images, output_hidden_states=True)
        states = [*output.hidden_states[1:-1], output.last_hidden_state]
        if states[-1].ndim == 4:
            return states
        grid = [side // self.net.config.patch_size for side in images.shape[2:]]
        return [tokens[:, -grid[0] * grid[1] :].transpose(1, 2).unflatten(2, grid) for tokens in states]


def _each_output(stages: Iterable[nn.Module], values: Tensor) -> list[Tensor]:
    return [values := stage(values) for stage in stages]


def create_timm(
    name: str, channels: int, size: int, given: dict[str, Any], **loading: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """The model without its classifier, and the arguments that it took. ViTs are made to accept any view size."""
    import timm

    create: Any = partial(timm.create_model, name, num_classes=0, in_chans=channels, **loading)
    for options in ({"img_size": size, "dynamic_img_size": True, "dynamic_img_pad": True}, {"img_size": size}):
        with suppress(TypeError):  # timm has no way to ask which arguments a family takes
            return create(**options | given), options | given
    return create(**given), given


def choose_architecture(name: str, channels: int, size: int) -> Architecture:
    if name == "small" or TORCHVISION_RESNET.fullmatch(name):
        return Architecture(name, channels)
    import timm

    name = name.removeprefix(TIMM)
    if not timm.is_model(name):
        raise UserError(
            f"Unknown backbone {name!r}. Use small, a torchvision ResNet such as resnet50 or resnet18-cifar, "
            "or a timm model such as vit_small_patch16_224."
        )
    with torch.random.fork_rng(devices=[]):
        return Architecture(TIMM + name, channels, create_timm(name, channels, size, {})[1])


def build(architecture: Architecture) -> Backbone:
    """A backbone with fresh weights."""
    name, channels = architecture.name, architecture.channels
    if name.startswith(TIMM):
        return Timm(build_network("timm", name.removeprefix(TIMM), channels, architecture.options))
    if name == "small" or TORCHVISION_RESNET.fullmatch(name):
        return (SmallNet if name == "small" else ResNet)(build_network("torchvision", name, channels, {}))
    if name.startswith(TRANSFORMERS):
        return Transformers(hugging_face.from_options(architecture.options))
    raise UserError("These weights belong to your own network. Pass it: viewmill.api.load_backbone(run, network).")


def measure_width(backbone: Backbone, channels: int, sizes: Iterable[int]) -> None:
    """Set `width`, and find out now whether the backbone takes every view size."""
    backbone.eval()
    for size in sizes:
        try:
            with torch.no_grad():
                backbone.width = backbone(torch.zeros(1, channels, size, size)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(f"The backbone cannot take {channels}-channel views of {size} px: {error}") from error
    backbone.train()
