"""The colour chain through Kornia's functions: the definition that the fused kernels are held to."""

import math
from collections.abc import Callable
from typing import Any

import kornia
import numpy as np
import torch
from kornia import enhance
from numpy.typing import NDArray
from torch import Tensor, nn

from ....common.devices import to_device
from ....common.errors import UserError
from .. import colours
from ..views import Shape

# These are the ones that agree with torchvision; the plainly named functions do not.
ADJUSTMENTS: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    colours.BRIGHTNESS: enhance.adjust_brightness_accumulative,
    colours.CONTRAST: enhance.adjust_contrast_with_mean_subtraction,
    colours.SATURATION: enhance.adjust_saturation_with_gray_subtraction,
    colours.HUE: lambda images, turns: enhance.adjust_hue(images, turns * (2 * math.pi)),
}


def colour_views(crops: Tensor, rows: NDArray[np.float32], white: int, radius: int) -> Tensor:
    """From (views, height, width, channels) integers to (views, channels, height, width) floats in [0, 1]."""
    images = crops.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format) / white

    def apply(change: Callable[[Tensor, Tensor], Tensor], where: NDArray[Any], amounts: NDArray[Any]) -> None:
        # Kornia's own ColorJitter draws one order for the batch, so each function gets a subset, chosen on the host.
        chosen = np.flatnonzero(where)
        if len(chosen):
            subset = to_device(chosen, images.device)
            images[subset] = change(images[subset], to_device(amounts[chosen], images.device))

    def blur(subset: Tensor, sigma: Tensor) -> Tensor:
        return kornia.filters.gaussian_blur2d(subset, 2 * radius + 1, sigma[:, None].expand(-1, 2))

    flip = rows[:, colours.FLIP]
    vertical_flip = rows[:, colours.VERTICAL_FLIP]
    turns = rows[:, colours.TURNS]
    sigma = rows[:, colours.SIGMA]
    solarise = rows[:, colours.SOLARISE]
    apply(lambda subset, _: kornia.geometry.hflip(subset), flip, flip)
    apply(lambda subset, _: kornia.geometry.vflip(subset), vertical_flip, vertical_flip)
    for quarters in (1, 2, 3):
        apply(lambda subset, _: subset.rot90(1, (2, 3)), turns >= quarters, turns)
    for slot in range(colours.SLOTS):
        for operation, adjust in ADJUSTMENTS.items():
            apply(adjust, rows[:, colours.OPERATIONS + slot] == operation, rows[:, colours.AMOUNTS + slot])
    apply(blur, sigma, sigma)
    apply(lambda subset, _: enhance.solarize(subset, 0.5), solarise, solarise)
    return images


def extra_steps(steps: dict[str, dict[str, Any]], channels: int, shape: Shape) -> nn.Sequential:
    """Build a recipe's further Kornia augmentations, and try each once, so that a mistake shows before training."""
    built = nn.Sequential()
    trial = torch.full((2, channels, *shape), 0.5)
    for name, arguments in steps.items():
        kind = getattr(kornia.augmentation, name, None)
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise UserError(f"kornia.augmentation has no class {name!r}. Examples: RandomRotation, RandomErasing.")
        tupled = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
        always = tupled | {"p": 1.0} if "p" in tupled else tupled
        try:
            with torch.random.fork_rng(devices=[]):
                built.append(kind(**tupled))
                made = kind(**always)(trial).shape
        except Exception as error:  # Kornia refuses arguments through many types
            raise UserError(f"The Kornia step {name} fails on {channels}-channel views: {error}") from error
        if made != trial.shape:
            raise UserError(f"The Kornia step {name} changes the size of a view, to {tuple(made[1:])}.")
    return built
