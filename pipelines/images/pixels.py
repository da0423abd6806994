"""The channels and depth that a data set trains in, and how a stray picture is brought to them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .colours import LUMA

Pixels = NDArray[Any]  # (height, width, channels), uint8 or uint16


class BadImage(Exception):
    """One file cannot be used. The message says why, and the caller names the file."""


@dataclass(frozen=True)
class PixelFormat:
    channels: int = 3
    bits: int = 8

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"uint{self.bits}")

    @property
    def white(self) -> int:
        return 2**self.bits - 1

    def __str__(self) -> str:
        return f"{self.bits}-bit " + {1: "grey", 3: "RGB"}.get(self.channels, f"{self.channels}-band")

    def conform(self, pixels: Pixels) -> Pixels:
        channels = pixels.shape[2]
        if channels == 1 and self.channels == 3:
            pixels = pixels.repeat(3, axis=2)
        elif channels == 3 and self.channels == 1:
            pixels = (pixels @ np.array(LUMA, np.float32) + 0.5).astype(pixels.dtype)[..., None]
        elif channels != self.channels:
            raise BadImage(f"it has {channels} channels where the data set has {self.channels}")
        if pixels.itemsize * 8 > self.bits:
            # Scaling by the bits in use keeps 12-bit data from turning black.
            white = 2 ** max(int(pixels.max()).bit_length(), 1) - 1
            pixels = (pixels * np.float32(255 / white) + 0.5).astype(np.uint8)
        elif pixels.itemsize * 8 < self.bits:
            pixels = pixels * np.uint16(257)
        return np.ascontiguousarray(pixels)


RGB = PixelFormat()


def as_unsigned(values: NDArray[Any]) -> Pixels:
    """Integers of up to 16 bits keep every level. Other types have no agreed white, and are stretched."""
    if values.dtype.kind in "iu" and values.itemsize <= 2:
        lowest = np.iinfo(values.dtype).min
        return (values.astype(np.int32) - lowest if lowest else values).astype(f"u{values.itemsize}", copy=False)
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    black, white = min(values.min(), 0), max(values.max(), 1)
    return ((values - black) * (65535 / (white - black)) + 0.5).astype(np.uint16)


def over_white(pixels: Pixels) -> Pixels:
    """Flatten a last channel of opacity. Dropping it would turn black-on-clear drawings wholly black."""
    white = np.iinfo(pixels.dtype).max
    opacity = pixels[..., -1:] / np.float32(white)
    return (pixels[..., :-1] * opacity + (1 - opacity) * white + 0.5).astype(pixels.dtype)
