"""Builds viewmill's image backbones with their own libraries alone. Exports carry this file as `load.py`:

from load import load
model = load("model.safetensors")    # (images, channels, height, width), normalised → (images, width)
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FrontName = Literal["sobel", "lightness"]
SMALL_WIDTHS = (32, 64, 128, 256)
CIFAR_STEM = "-cifar"


def small_net(channels: int) -> nn.Sequential:
    """Four convolutions, for checks of learning on a CPU. Strides replace pooling, which is slow there."""
    shapes = zip((channels, *SMALL_WIDTHS), SMALL_WIDTHS, (4, 3, 3, 3), (2, 2, 2, 1), strict=False)
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, side, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True))
        for before, after, side, stride in shapes
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def build_network(library: str, name: str, channels: int, options: dict[str, Any]) -> nn.Module:
    """A network without a classifier, with fresh weights."""
    if name == "small":
        return small_net(channels, **options)
    base = name.removesuffix(CIFAR_STEM)
    cifar = name.endswith(CIFAR_STEM)
    if library == "timm":
        import timm

        net = timm.create_model(base, num_classes=0, in_chans=channels, **options)
    else:
        import torchvision

        net = torchvision.models.get_model(base, **options)
        net.fc = nn.Identity()
    if cifar or (library != "timm" and channels != 3):
        side = 3 if cifar else 7
        stride = 1 if cifar else 2
        net.conv1 = nn.Conv2d(channels, 64, side, stride, side // 2, bias=False)
        nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
    if cifar:
        net.maxpool = nn.Identity()
    return net


def to_lab(rgb: Tensor) -> Tensor:
    """sRGB in [0, 1], channels in dimension 1, as CIE Lab under D65."""
    linear = torch.where(rgb > 0.04045, ((rgb.clamp_min(0) + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    red, green, blue = linear.unbind(1)
    x = (0.412453 * red + 0.357580 * green + 0.180423 * blue) / 0.95047
    y = 0.212671 * red + 0.715160 * green + 0.072169 * blue
    z = (0.019334 * red + 0.119193 * green + 0.950227 * blue) / 1.08883
    x, y, z = (
        torch.where(value > 0.008856, value.clamp_min(0.008856) ** (1 / 3), 7.787 * value + 4 / 29)
        for value in (x, y, z)
    )
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)


class Front(nn.Module):
    """A fixed change to the input that keeps three channels, so that the network itself stays standard.

    `lightness` is Lab's L, centred and scaled. `sobel` is the two slopes of the channels' mean, and a blank.
    """

    mean: Tensor
    std: Tensor
    slopes: Tensor

    def __init__(self, name: FrontName, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.name = name
        across = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
        self.register_buffer("slopes", torch.stack([across, across.T, 0 * across])[:, None], persistent=False)
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, views: Tensor) -> Tensor:
        if self.name == "sobel":
            return F.conv2d(views, self.slopes.expand(3, 3, 3, 3) / 3, padding=1)
        lightness = (to_lab(views * self.std + self.mean)[:, 0, :, :, None] - 50) / 25
        return lightness.repeat(1, 1, 1, 3).permute(0, 3, 1, 2).to(views.dtype)


def load(weights: str | Path) -> nn.Module:
    """An exported backbone, strictly loaded and in evaluation mode. The JSON beside it says how to prepare images."""
    from safetensors.torch import load_file

    weights = Path(weights)
    card = json.loads(weights.with_name(f"{weights.stem}.preprocessing.json").read_text())
    net = build_network(**card["network"])
    state = load_file(weights) if weights.suffix == ".safetensors" else torch.load(weights, weights_only=True)
    net.load_state_dict(state)
    if card["front"]:
        net = nn.Sequential(Front(card["front"], card["front_mean"], card["front_std"]), net)
    return net.eval()
