"""What every format's reader offers."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from .pixels import BadImage, PixelFormat, Pixels
from .stored import Alpha, Stored, Values

MAX_PIXELS = 2**28  # a 200-megapixel phone photo fits


class Picture(ABC):
    """A file of which only the header has been read. `height` and `width` are those of the upright picture."""

    dtype: np.dtype[Any] = np.dtype(np.uint8)
    alpha = Alpha.NONE  # of the band that the stored values have beyond `channels`
    no_data: float | None = None

    def __init__(self, data: bytes, height: int, width: int, channels: int, orientation: int = 1) -> None:
        if not 0 < height * width * max(channels, 3) <= 3 * MAX_PIXELS:
            raise BadImage(f"its size, {width}×{height}×{channels}, is outside the limit of {MAX_PIXELS:,} pixels")
        self.data = data
        self.channels = channels
        self.orientation = orientation if orientation in range(1, 9) else 1
        is_turned = self.orientation > 4
        self.height = width if is_turned else height
        self.width = height if is_turned else width

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def bits(self) -> int:
        """The depth in which it would train."""
        return 8 if self.dtype == np.uint8 else 16

    def upper_part(self, rows: int) -> "Picture":
        """A picture that starts with these rows of this one, and is bad if this one is. It may be this one."""
        return self

    def decode(self, wanted: PixelFormat | None = None, reduction: float = 1) -> tuple[Pixels, int]:
        """The pixels, and the factor by which they were shrunk, which is at most `reduction`."""
        wanted = wanted or PixelFormat(self.channels, self.bits)
        stored, factor = self.stored(wanted.channels, reduction)
        return wanted.conform(stored), factor

    def stored(self, wanted_channels: int | None = None, reduction: float = 1) -> tuple[Stored, int]:
        """As `decode`, but the file's own values, in their own type."""
        try:
            values, factor = self._read(wanted_channels or self.channels, reduction)
        except Exception as error:  # decoders report damage through many types
            raise BadImage(str(error) or type(error).__name__) from error
        if self.orientation > 4:
            values = values.swapaxes(0, 1)
        if self.orientation in (2, 3, 6, 7):
            values = values[:, ::-1]
        if self.orientation in (3, 4, 7, 8):
            values = values[::-1]
        return Stored(values, self.alpha, self.no_data), factor

    @abstractmethod
    def _read(self, wanted_channels: int, reduction: float) -> tuple[Values, int]: ...
