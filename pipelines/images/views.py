"""How a recipe describes the views of an image."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from ...common.settings import Settings, Share, rising

# Gives the papers' 23 taps at σ = 2.
BLUR_RADIUS_IN_SIGMAS = 5.5
LARGEST_VIEW = 4096


Range = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(rising)]
Shape = tuple[int, int]  # height and width
Side = Annotated[int, Field(ge=2, le=LARGEST_VIEW)]
_SIDE = TypeAdapter[int](Side)
_SIDES = TypeAdapter[Shape](tuple[Side, Side])


def _one_or_two_sides(size: object) -> int | Shape:
    """Left to the union, a mistake would be reported once for each of its members."""
    return (_SIDES if isinstance(size, list | tuple) else _SIDE).validate_python(size)


def _stepped(side: int, scale: float) -> int:
    step = 16 if side >= 96 else 4
    stepped = max(round(scale * side / step), 1) * step
    return side if scale == 1 else min(stepped, side)


class Jitter(Settings):
    """Four colour changes in an order drawn per view. Hue is in turns."""

    p: Share = 0.0
    """The chance that a view's colours are jittered."""
    brightness: NonNegativeFloat = 0.4
    """Brightness is multiplied by a factor within this distance of 1."""
    contrast: NonNegativeFloat = 0.4
    """Contrast is multiplied by a factor within this distance of 1."""
    saturation: NonNegativeFloat = 0.4
    """Saturation is multiplied by a factor within this distance of 1."""
    hue: float = Field(default=0.1, ge=0, le=0.5)
    """The hue turns by up to this share of the colour circle, either way."""


class Blur(Settings):
    """Gaussian blur, with σ in pixels of the view."""

    p: Share = 0.0
    """The chance that a view is blurred."""
    sigma: Range = (0.1, 2.0)
    """The least and the most σ, in pixels of the view."""


class View(Settings):
    """`count` independent draws of: crop, flips, turn, jitter, grey, blur, solarise, extra Kornia steps."""

    size: Annotated[int | Shape, BeforeValidator(_one_or_two_sides)]
    """The side of a square view, or [height, width], in pixels."""
    count: PositiveInt = 1
    """The number of such views of each image."""
    area: Range = (0.08, 1.0)
    """The least and the most of the image's area that a crop covers."""
    aspect: Range = (3 / 4, 4 / 3)
    """The least and the most ratio of a crop's width to its height, as a multiple of the view's own ratio."""
    flip: Share = 0.5
    """The chance of a flip from left to right."""
    vertical_flip: Share = 0.0
    """The chance of a flip from top to bottom."""
    turn: Share = 0.0
    """The chance of a turn by 0, 1, 2 or 3 quarters, each as likely as the others."""
    jitter: Jitter = Jitter()
    """Random changes of brightness, contrast, saturation and hue."""
    grey: Share = 0.0
    """The chance that a view is turned grey."""
    grey_first: bool = False
    """Turn grey before the jitter, as MoCo v1 does."""
    blur: Blur = Blur()
    """Gaussian blur."""
    solarise: Share = 0.0
    """The chance that values above the middle of the range are inverted."""
    kornia: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Further steps: each names a class in kornia.augmentation, and gives its arguments."""

    @model_validator(mode="after")
    def _turns_need_a_square(self) -> Self:
        if self.turn and len(set(self.shape)) > 1:
            raise ValueError("only a square view can take quarter turns. Use `flip` and `vertical_flip`")
        return self

    @property
    def shape(self) -> Shape:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def scaled(self, scale: float) -> "View":
        """Smaller, in steps that suit a network's strides, and as blurred for its size."""
        height, width = (_stepped(side, scale) for side in self.shape)
        size = height if height == width else (height, width)
        sigma = tuple(each * height / self.shape[0] for each in self.blur.sigma)
        blur = self.blur.model_copy(update={"sigma": sigma})
        return self.model_copy(update={"size": size, "blur": blur})


class Ramp(Settings):
    """Small views first, which cost less."""

    first: float = Field(default=1.0, gt=0, le=1)
    """The share of their size at which views start. 1 means no ramp."""
    until: float = Field(default=0.75, gt=0, lt=1)
    """The share of the run after which views have their full size."""
    stages: PositiveInt = 2
    """The number of equally long stages before that."""

    def scale(self, progress: float) -> float:
        stage = int(self.stages * progress / self.until)
        return 1.0 if stage >= self.stages else self.first + (1 - self.first) * stage / self.stages

    def scales(self) -> list[float]:
        return [self.scale(self.until * (stage + 0.5) / self.stages) for stage in range(self.stages + 1)]


@dataclass(frozen=True)
class Resolution:
    """Neighbouring views of one size. They share a tensor, and so a pass through the backbone."""

    shape: Shape
    first: int  # the number of views before this resolution
    views: tuple[View, ...]

    def scaled(self, scale: float) -> "Resolution":
        views = tuple(view.scaled(scale) for view in self.views)
        return Resolution(views[0].shape, self.first, views)

    @property
    def count(self) -> int:
        return sum(view.count for view in self.views)

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.count)

    @property
    def blur_radius(self) -> int:
        widest = max(view.blur.sigma[1] for view in self.views)
        return min(math.ceil(BLUR_RADIUS_IN_SIGMAS * widest), min(self.shape) - 1)


def by_resolution(views: Iterable[View]) -> list[Resolution]:
    resolutions: list[Resolution] = []
    for shape, group in groupby(views, key=lambda view: view.shape):
        resolutions.append(Resolution(shape, sum(earlier.count for earlier in resolutions), tuple(group)))
    return resolutions
