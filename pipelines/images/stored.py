"""A picture's values as its file holds them, and which of them are measurements."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]  # (height, width, bands), of any integer or floating-point type

HUGE = 1e20  # values this large are fill values, such as float32's largest
CUSTOMARY_SENTINELS = (-99999, -32768, -32767, -9999, -999, 9999, 32767, 65535)
# A sentinel lies this far from a picture's other values, in multiples of their span.
CUSTOMARY_GAP = 0.1
OTHER_GAP = 3
FEWEST_LEVELS = 8  # with fewer, the picture is a mask or a drawing, in which gaps mean nothing

SAMPLED_VALUES = 2**14
FEWEST_SAMPLED_PIXELS = 256


class Alpha(IntEnum):
    """What a file says of its last band. Raw records hold these numbers."""

    NONE = 0
    OPACITY = 1
    TAGGED = 2  # a TIFF's opacity. Many writers tag any fourth band so, near-infrared included.
    PREMULTIPLIED = 3  # the same, with colours that have been multiplied by it


@dataclass(frozen=True)
class Stored:
    values: Values
    alpha: Alpha = Alpha.NONE
    no_data: float | None = None  # the file's own tag

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    def sample(self) -> "Stored":
        """A fixed random choice of the pixels, as a picture one pixel wide."""
        height, width, bands = self.values.shape
        count = min(max(SAMPLED_VALUES // bands, FEWEST_SAMPLED_PIXELS), height * width)
        chosen = np.random.default_rng(0).choice(height * width, count, replace=False)
        rows, columns = np.divmod(chosen, width)
        return replace(self, values=self.values[rows, columns, None])

    def opacity(self) -> NDArray[np.float32]:
        """The last band, from 0 for clear to 1 for opaque."""
        band = self.values[..., -1:]
        if band.max() == 255:  # GIS software writes 0 and 255 at any depth
            opaque = 255
        elif band.dtype.kind == "f":
            opaque = 1
        else:
            opaque = np.iinfo(band.dtype).max
        return np.nan_to_num(band.astype(np.float32) / np.float32(opaque)).clip(0, 1)

    def alpha_is_measurement(self) -> bool:
        """Whether a band tagged as opacity cannot be that: it is hardly anywhere opaque, and is faint or varied."""
        if self.alpha not in (Alpha.TAGGED, Alpha.PREMULTIPLIED):
            return False
        opacity = self.opacity()
        if self.values.dtype.kind == "f" and np.any(self.values[..., -1] > 255):
            return True
        is_varied = len(np.unique(opacity)) >= FEWEST_LEVELS
        return bool(np.mean(opacity == 1) <= 0.01 and (is_varied or opacity.max() < 0.25))

    def missing(self, no_data: float | None = None) -> NDArray[np.bool_]:
        """True at NaN, infinities, the file's no-data value, the given `no_data`, and sentinels such as -9999."""
        missing = ~(np.abs(self.values, dtype=np.float64) < HUGE)
        for value in (self.no_data, no_data):
            missing |= self.values == as_stored(value, self.values.dtype)
        if self.is_deep:
            missing |= np.isin(self.values, _sentinels(self.values[~missing]))
        return missing


def as_stored(value: float | None, dtype: np.dtype[Any]) -> float:
    """A no-data value after the rounding that an array of this type gives it. NaN, which equals nothing, for none."""
    if value is None or abs(value) >= HUGE:
        return np.nan
    return float(np.float32(value)) if dtype == np.float32 else float(value)


def _sentinels(values: NDArray[Any]) -> list[float]:
    """The lowest and the highest value, if they stand for no data although the file does not say so."""
    levels = np.unique(values).astype(np.float64)
    if len(levels) < FEWEST_LEVELS:
        return [level for level in levels[:1] if level < 0 and level in CUSTOMARY_SENTINELS]
    span = levels[-2] - levels[1]
    found = []
    for level, neighbour in (levels[:2], levels[:-3:-1]):
        least_gap = CUSTOMARY_GAP if level in CUSTOMARY_SENTINELS else OTHER_GAP
        if level != 0 and abs(level - neighbour) > least_gap * span:  # zero is a true black
            found.append(level)
    return found
