"""The values that stand for black and white in a data set, whatever its depth, sign or floating-point type."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator

from ...common.jit import exact_kernel
from ...common.settings import Settings
from .stored import HUGE, Values, as_stored

# A set's core leaves out this share of each picture's values at either end, and then this share of the pictures.
OUTLYING_VALUES = 0.001
OUTLYING_PICTURES = 0.03
ROUNDING_SLACK = 0.2
ALIKE_OVERLAP = 0.5
NUMBER_TYPES = {np.dtype(code).name for code in np.typecodes["AllInteger"] + np.typecodes["Float"]}


def _checked_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    black, white = bounds
    if not -HUGE < black < white < HUGE:
        raise ValueError("a value range is the value of black, and then the larger one of white")
    return bounds


def _split_bounds(bounds: object) -> object:
    """On the command line they are written as 0,4095 or [0, 4095]."""
    return bounds.strip("[]").split(",") if isinstance(bounds, str) else bounds


Bounds = Annotated[tuple[float, float], BeforeValidator(_split_bounds), AfterValidator(_checked_bounds)]


class GivenRange(Settings):
    """What the user says of a set's values."""

    value_range: Bounds | None = None
    """The values of black and of white. By default they are measured, for any set that is not of 8 bits."""
    no_data: float | None = None
    """A value that marks missing pixels, besides NaN, a file's own tag and sentinels such as -9999."""


@dataclass(frozen=True)
class ValueRange:
    black: float
    white: float
    dtype: str  # of the files that it was chosen for
    no_data: float | None = None  # given by the user; it is shown as black
    fixed: bool = False  # given by the user or settled for a command, so never measured again

    def __post_init__(self) -> None:
        _checked_bounds((self.black, self.white))
        if self.dtype not in NUMBER_TYPES:
            raise ValueError(f"{self.dtype} is not a type of pixel")

    def __str__(self) -> str:
        return f"{self.black:.7g} to {self.white:.7g}"

    @property
    def span(self) -> float:
        return self.white - self.black

    def applies_to(self, dtype: np.dtype[Any]) -> bool:
        """8-bit files have a scale of their own, which no deeper file shares."""
        return (dtype == np.uint8) == (self.dtype == "uint8")

    def resembles(self, other: "ValueRange") -> bool:
        together = max(self.white, other.white) - min(self.black, other.black)
        return self._overlap(other) >= ALIKE_OVERLAP * together

    def clips(self, other: "ValueRange") -> bool:
        """Whether most of the other range lies outside this one."""
        return self._overlap(other) < ALIKE_OVERLAP * other.span

    def _overlap(self, other: "ValueRange") -> float:
        return min(self.white, other.white) - max(self.black, other.black)

    def rounded(self, slack: float = ROUNDING_SLACK) -> "ValueRange":
        """0 to 1, 255, 4095, 65535 or the like, if the range is within `slack` of that, as a photo's would be."""
        if self.fixed or self.black < 0:
            return self
        full_scale = 2 ** math.ceil(self.white).bit_length() - 1
        if max(self.black, full_scale - self.white) > slack * full_scale:
            return self
        return replace(self, black=0.0, white=float(full_scale))

    def rescale(self, values: Values, dtype: np.dtype[Any], no_data: float | None) -> NDArray[Any]:
        """Spread the range over all the levels of the unsigned `dtype`. `no_data` is the file's own tag."""
        values = np.ascontiguousarray(values)
        pixels = np.empty(values.shape, dtype)
        no_data_values = as_stored(no_data, values.dtype), as_stored(self.no_data, values.dtype)
        bounds = float(self.black), float(self.white)
        _rescale(values.reshape(-1), bounds, no_data_values, float(np.iinfo(dtype).max), pixels.reshape(-1))
        return pixels


@exact_kernel
def _rescale(
    values: NDArray[Any], bounds: tuple[float, float], no_data: tuple[float, float], top: float, out: NDArray[Any]
) -> None:
    black, white = bounds
    gain = top / (white - black)
    for i in range(len(values)):
        value = np.float64(values[i])
        is_data = (abs(value) < HUGE) & (value != no_data[0]) & (value != no_data[1])
        level = min(max((value - black) * gain, 0.0), top) if is_data else 0.0
        out[i] = np.int32(level + 0.5)


def robust_bounds(pictures: Sequence[NDArray[Any]]) -> tuple[float, float]:
    """The lowest and highest of some pictures' values, but for hot pixels and odd files far from the rest.

    Far means further from the set's core than the core is wide. Scaling and shifting the values does the same to
    the result, so the type that they are stored in makes no difference.
    """
    pictures = [values for values in pictures if len(values)]
    if not pictures:
        return 0.0, 1.0
    ends = np.array([_ends(values) for values in pictures])
    core_low = np.quantile(ends[:, 0], OUTLYING_PICTURES, method="lower")
    core_high = np.quantile(ends[:, 1], 1 - OUTLYING_PICTURES, method="higher")
    reach = (core_high - core_low) or np.inf
    near = [values[(values >= core_low - reach) & (values <= core_high + reach)] for values in pictures]
    low = min(float(values.min()) for values in near if len(values))
    high = max(float(values.max()) for values in near if len(values))
    return (low, high) if low < high else (min(low, 0.0), max(high, 1.0))


def _ends(values: NDArray[Any]) -> NDArray[np.float64]:
    skipped = round(OUTLYING_VALUES * len(values))
    places = [skipped, len(values) - 1 - skipped]
    return np.partition(values, places)[places].astype(np.float64)
