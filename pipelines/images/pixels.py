"""The channels, depth and value range that a data set trains in, and how each picture is brought to them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .colours import LUMA
from .stored import Alpha, Stored, Values
from .value_range import ValueRange

Pixels = NDArray[Any]  # (height, width, channels), uint8 or uint16, from 0 for black to the type's largest for white


class BadImage(Exception):
    """One file cannot be used. The message says why, and the caller names the file."""


@dataclass(frozen=True)
class PixelFormat:
    """Two formats are equal if they give arrays of one kind, whatever they read as black and white."""

    channels: int = 3
    bits: int = 8
    range: ValueRange | None = field(default=None, compare=False)
    drops_alpha: bool = field(default=False, compare=False)  # TIFFs tag as opacity a band that is not wanted

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.bits == 8 else np.uint16)

    @property
    def white(self) -> int:
        return 2**self.bits - 1

    @property
    def main_range(self) -> ValueRange | None:
        """That of the set as a whole. An 8-bit set may have a range that is only for its few deep files."""
        if self.range is not None and (self.bits > 8 or self.range.fixed):
            return self.range
        return None

    def __str__(self) -> str:
        if self.main_range is None:
            return describe_pixels(self.dtype, self.channels)
        dtype = np.dtype(self.main_range.dtype)
        return f"{describe_pixels(dtype, self.channels)} with values from {self.main_range}"

    def conform(self, stored: Stored) -> Pixels:
        values = stored.values
        opacity = None
        if stored.alpha and values.shape[2] != self.channels:
            values = values[..., :-1]
            if stored.alpha == Alpha.OPACITY or not self.drops_alpha:
                opacity = stored.opacity()
        if self.range is not None and self.range.applies_to(values.dtype):
            pixels = self.range.rescale(values, self.dtype, stored.no_data)
        else:
            pixels = _as_unsigned(values)
        pixels = self._with_depth(self._with_channels(pixels))
        if opacity is not None:
            pixels = self._over_white(pixels, opacity, stored.alpha)
        return np.ascontiguousarray(pixels)

    def _with_channels(self, pixels: Pixels) -> Pixels:
        channels = pixels.shape[2]
        if channels == self.channels:
            return pixels
        if channels == 1 and self.channels == 3:
            return pixels.repeat(3, axis=2)
        if channels == 3 and self.channels == 1:
            return (pixels @ np.array(LUMA, np.float32) + 0.5).astype(pixels.dtype)[..., None]
        raise BadImage(f"it has {channels} channels where the data set has {self.channels}")

    def _with_depth(self, pixels: Pixels) -> Pixels:
        if pixels.itemsize * 8 > self.bits:
            # There is no range to go by. Scaling by the bits in use keeps 12-bit data from turning black.
            white = 2 ** max(int(pixels.max()).bit_length(), 1) - 1
            return (pixels * np.float32(255 / white) + 0.5).astype(np.uint8)
        if pixels.itemsize * 8 < self.bits:
            return pixels * np.uint16(257)
        return pixels

    def _over_white(self, pixels: Pixels, opacity: NDArray[np.float32], alpha: Alpha) -> Pixels:
        """Dropping the opacity instead would turn black-on-clear drawings wholly black."""
        covering = pixels if alpha == Alpha.PREMULTIPLIED else pixels * opacity
        flat = covering + (1 - opacity) * self.white + 0.5
        return np.minimum(flat, self.white).astype(pixels.dtype)


RGB = PixelFormat()


def describe_pixels(dtype: np.dtype[Any], channels: int) -> str:
    """Such as "16-bit signed grey"."""
    kind = {"i": " signed", "f": " float"}.get(dtype.kind, "")
    bands = {1: "grey", 3: "RGB"}.get(channels, f"{channels}-band")
    return f"{8 * dtype.itemsize}-bit{kind} {bands}"


def _as_unsigned(values: Values) -> Pixels:
    """For a file that no range applies to. Integers of up to 16 bits keep every level; other types are stretched."""
    if values.dtype.kind == "u" and values.itemsize <= 2:
        return values
    if values.dtype.kind == "i" and values.itemsize <= 2:
        return (values.astype(np.int32) - np.iinfo(values.dtype).min).astype(f"u{values.itemsize}")
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    black = min(values.min(), 0)
    white = max(values.max(), 1)
    return ((values - black) * (65535 / (white - black)) + 0.5).astype(np.uint16)
