"""How a recipe describes the views of an image."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ...common.settings import Settings, Share

# Gives the papers' 23 taps at σ = 2.
BLUR_RADIUS_IN_SIGMAS = 5.5


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


Range = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_rising)]


class Jitter(Settings):
    """Four colour changes in an order drawn per view. Hue is in turns."""

    p: Share = 0.0
    brightness: NonNegativeFloat = 0.4
    contrast: NonNegativeFloat = 0.4
    saturation: NonNegativeFloat = 0.4
    hue: float = Field(default=0.1, ge=0, le=0.5)


class Blur(Settings):
    """Gaussian blur, with σ in pixels of the view."""

    p: Share = 0.0
    sigma: Range = (0.1, 2.0)


class View(Settings):
    """`count` independent draws of: crop, flip, jitter, grey, blur, solarise, extra Kornia steps."""

    size: int = Field(ge=2, le=4096)
    count: PositiveInt = 1
    area: Range = (0.08, 1.0)
    aspect: Range = (3 / 4, 4 / 3)
    flip: Share = 0.5
    jitter: Jitter = Jitter()
    grey: Share = 0.0
    grey_first: bool = False  # before the jitter, as MoCo v1 has it
    blur: Blur = Blur()
    solarise: Share = 0.0
    kornia: dict[str, dict[str, Any]] = Field(default_factory=dict)  # class in kornia.augmentation → its arguments

    def scaled(self, scale: float) -> "View":
        """Smaller, in steps that suit a network's strides, and as blurred for its size."""
        step = 16 if self.size >= 96 else 4
        size = self.size if scale == 1 else min(max(round(scale * self.size / step), 1) * step, self.size)
        sigma = tuple(each * size / self.size for each in self.blur.sigma)
        return self.model_copy(update={"size": size, "blur": self.blur.model_copy(update={"sigma": sigma})})


class Ramp(Settings):
    """Small views first, which cost less."""

    first: float = Field(default=1.0, gt=0, le=1)  # the share of their size at which views start; 1 is no ramp
    until: float = Field(default=0.75, gt=0, lt=1)  # the share of the run after which they have their full size
    stages: PositiveInt = 2  # of equal length, before that

    def scale(self, progress: float) -> float:
        stage = int(self.stages * progress / self.until)
        return 1.0 if stage >= self.stages else self.first + (1 - self.first) * stage / self.stages

    def scales(self) -> list[float]:
        return [self.scale(self.until * (stage + 0.5) / self.stages) for stage in range(self.stages + 1)]


@dataclass(frozen=True)
class Resolution:
    """Neighbouring views of one size. They share a tensor, and so a pass through the backbone."""

    size: int
    first: int  # the number of views before this resolution
    views: tuple[View, ...]

    def scaled(self, scale: float) -> "Resolution":
        views = tuple(view.scaled(scale) for view in self.views)
        return Resolution(views[0].size, self.first, views)

    @property
    def count(self) -> int:
        return sum(view.count for view in self.views)

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.count)

    @property
    def blur_radius(self) -> int:
        widest = max(view.blur.sigma[1] for view in self.views)
        return min(math.ceil(BLUR_RADIUS_IN_SIGMAS * widest), self.size - 1)


def by_resolution(views: Iterable[View]) -> list[Resolution]:
    resolutions: list[Resolution] = []
    for size, group in groupby(views, key=lambda view: view.size):
        resolutions.append(Resolution(size, sum(earlier.count for earlier in resolutions), tuple(group)))
    return resolutions
