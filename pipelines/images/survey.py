"""What a data set is like: judged from a fixed sample before a run, or counted in full by `viewmill scan`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ...common.errors import UserError
from ...common.progress import Progress
from ...common.workers import Workers
from ..randomness import sample_ids
from .decode import open_picture
from .picture import Picture
from .pixels import BadImage, PixelFormat, describe_pixels
from .sources import UNLABELLED, Source
from .stored import Stored
from .value_range import ValueRange, robust_bounds

SAMPLE = 256
THUMBNAIL = 128  # statistics are taken from about this many pixels a side


@dataclass(frozen=True)
class Statistics:
    """Per band, on a scale where black is 0 and white is 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def for_files(self, pixel_format: PixelFormat) -> dict[str, Any]:
        """With the range folded in, so that (values / white - mean) / std normalises the files' own values.

        `white` is the largest value of an 8- or 16-bit type, and otherwise 1.
        """
        value_range = pixel_format.main_range
        if value_range is None:
            white = pixel_format.white
            return {"value_range": (0, white), "white": white, "mean": self.mean, "std": self.std}
        dtype = np.dtype(value_range.dtype)
        white = np.iinfo(dtype).max if dtype.itemsize <= 2 else 1
        return {
            "value_range": (value_range.black, value_range.white),
            "white": white,
            "mean": tuple((value_range.black + mean * value_range.span) / white for mean in self.mean),
            "std": tuple(std * value_range.span / white for std in self.std),
        }


@dataclass(frozen=True)
class SampledFile:
    channels: int  # with a band that is tagged as opacity, but is a measurement
    has_mistagged_band: bool
    pixels: Stored | None  # a sample, unless the header says all that is needed

    @classmethod
    def read(cls, data: bytes) -> "SampledFile":
        picture = open_picture(data)
        pixels = picture.stored()[0].sample() if picture.bits > 8 or picture.alpha else None
        mistagged = pixels is not None and pixels.alpha_is_measurement()
        return cls(picture.channels + mistagged, mistagged, pixels)


class Survey:
    """A sample of a set's files. `survey` gives the one of a source."""

    def __init__(self, source: Source, workers: Workers) -> None:
        results = dict(source.map(SampledFile.read, sample_ids(len(source), SAMPLE), workers))
        self.files = {image: file for image, file in results.items() if isinstance(file, SampledFile)}
        samples = [file.pixels for file in self.files.values() if file.pixels is not None]
        self.deep_samples = [pixels for pixels in samples if pixels.is_deep]
        self.is_deep = 2 * len(self.deep_samples) > len(self.files)
        self.has_mistagged_band = 2 * sum(file.has_mistagged_band for file in self.files.values()) > len(self.files)
        image, first = next(iter(results.items()))
        self._unreadable = f"No image in {source.path} can be read. {source.name(image)}: {first}."

    @property
    def format(self) -> PixelFormat:
        return self.choose_format()

    def choose_format(
        self,
        channels: int | None = None,
        bits: int | None = None,
        bounds: tuple[float, float] | None = None,
        no_data: float | None = None,
    ) -> PixelFormat:
        """What is not given comes from the sample."""
        if not self.files:
            raise UserError(self._unreadable)
        channels = channels or self._channels()
        bits = bits or (16 if self.is_deep else 8)
        value_range = self._value_range(channels, bounds, no_data)
        if value_range is not None and value_range.dtype == "uint8":
            bits = 16  # loaders take 8-bit files as they are for an 8-bit format
        elif value_range is not None and not self.is_deep:
            value_range = value_range.rounded(slack=1)  # a few deep files among photos are photos, however dark
        elif value_range is not None and bits == 8:
            value_range = replace(value_range.rounded(), fixed=True)
        return PixelFormat(channels, bits, value_range, self.has_mistagged_band)

    def _channels(self) -> int:
        """The commonest number, except that any colour makes a grey set RGB."""
        counts = [file.channels for file in self.files.values()]
        commonest = _commonest(counts)
        return 3 if commonest == 1 and 3 in counts else commonest

    def _value_range(
        self, channels: int, bounds: tuple[float, float] | None, no_data: float | None
    ) -> ValueRange | None:
        if not self.deep_samples:
            if bounds is None and no_data is None:
                return None
            black, white = bounds or (0, 255)
            return ValueRange(black, white, "uint8", no_data, fixed=True)
        dtype = _commonest(pixels.values.dtype.name for pixels in self.deep_samples)
        black, white = bounds or robust_bounds(
            [self._measurements(pixels, channels, no_data) for pixels in self.deep_samples]
        )
        return ValueRange(black, white, dtype, no_data, fixed=bounds is not None)

    def _measurements(self, pixels: Stored, channels: int, no_data: float | None) -> NDArray[Any]:
        """The values that will be seen, as a flat array."""
        if pixels.alpha and pixels.values.shape[2] != channels:
            visible = slice(None) if self.has_mistagged_band else pixels.opacity()[:, 0, 0] > 0
            pixels = Stored(pixels.values[visible, :, :-1], no_data=pixels.no_data)
        return pixels.values[~pixels.missing(no_data)]


_surveys: WeakKeyDictionary[Source, Survey] = WeakKeyDictionary()


def survey(source: Source, workers: Workers | None = None) -> Survey:
    """The sample is read once, however many parts of a run ask for it."""
    if source not in _surveys:
        _surveys[source] = Survey(source, workers or Workers())
    return _surveys[source]


def _commonest[Item](items: Iterable[Item]) -> Item:
    return Counter(items).most_common(1)[0][0]


class _Moments:
    """Band statistics in which every picture weighs the same, but for its missing values."""

    def __init__(self, wanted: PixelFormat) -> None:
        self._wanted = wanted
        self._sums = np.zeros((3, wanted.channels))

    def of_picture(self, picture: Picture) -> NDArray[np.float64]:
        value_range = self._wanted.range
        if picture.bits > 8 or (value_range is not None and value_range.applies_to(picture.dtype)):
            return self.of_sample(picture.stored()[0].sample())
        pixels, _ = picture.decode(self._wanted, min(picture.height, picture.width) / THUMBNAIL)
        stride = max(min(pixels.shape[:2]) // THUMBNAIL, 1)
        bands = self._bands(pixels[::stride, ::stride])
        return np.stack([np.ones(len(bands)), bands.mean(1), np.square(bands).mean(1)])

    def of_sample(self, sample: Stored) -> NDArray[np.float64]:
        bands = self._bands(self._wanted.conform(sample))
        missing = sample.missing(self._wanted.range.no_data if self._wanted.range else None)[:, 0].T
        if len(missing) != len(bands):
            missing = np.asarray(missing[: len(missing) - bool(sample.alpha)].any(0))
        weights = np.broadcast_to(~missing, bands.shape)
        return np.stack([(weights * bands**power).mean(1) for power in range(3)])

    def _bands(self, pixels: NDArray[Any]) -> NDArray[np.float64]:
        return pixels.reshape(-1, self._wanted.channels).T.astype(np.float64, order="C") / self._wanted.white

    def add(self, moments: NDArray[np.float64]) -> None:
        self._sums += moments

    def statistics(self) -> Statistics:
        mean, square = self._sums[1:] / np.maximum(self._sums[0], 1e-9)
        std = np.sqrt(np.maximum(square - mean**2, 0))
        # A band that never varies, such as a mask, must not have its rounding noise blown up.
        return Statistics(tuple(mean.tolist()), tuple(np.maximum(std, 1 / self._wanted.white).tolist()))


def measure(source: Source, wanted: PixelFormat, workers: Workers) -> Statistics:
    """Of the surveyed files. Those that the survey has decoded are not read again."""
    moments = _Moments(wanted)
    undecoded = []
    for image, file in survey(source, workers).files.items():
        if file.pixels is None:
            undecoded.append(image)
        else:
            with suppress(BadImage):
                moments.add(moments.of_sample(file.pixels))
    for _, result in source.map(lambda data: moments.of_picture(open_picture(data)), undecoded, workers):
        if not isinstance(result, BadImage):
            moments.add(result)
    return moments.statistics()


def _spread(values: Sequence[int]) -> dict[str, int]:
    least, median, most = np.percentile(values or [0], [0, 50, 100]).astype(int).tolist()
    return {"min": least, "median": median, "max": most}


def scan(source: Source, workers: Workers) -> dict[str, Any]:
    """Decode every file."""
    wanted = survey(source, workers).format
    moments = _Moments(wanted)

    def inspect(data: bytes) -> tuple[NDArray[np.float64], int, int, str]:
        picture = open_picture(data)
        channels = picture.channels + bool(picture.alpha and wanted.channels == picture.channels + 1)
        return moments.of_picture(picture), picture.width, picture.height, describe_pixels(picture.dtype, channels)

    widths = []
    heights = []
    bad = {}
    formats: Counter[str] = Counter()
    with Progress("scanning", len(source)) as progress:
        for image, result in source.map(inspect, range(len(source)), workers):
            if isinstance(result, BadImage):
                bad[source.name(image)] = str(result)
            else:
                own_moments, width, height, found = result
                moments.add(own_moments)
                widths.append(width)
                heights.append(height)
                formats[found] += 1
            if image % 64 == 0:
                progress.update(image)
    counts = np.bincount(source.labels[source.labels != UNLABELLED], minlength=len(source.classes))
    return {
        "files": len(source),
        "images": len(widths),
        "bytes": int(source.sizes().sum()),
        "classes": dict(zip(source.classes, counts.tolist(), strict=True)),
        "width": _spread(widths),
        "height": _spread(heights),
        "formats": dict(formats.most_common()),
        "channels": wanted.channels,
        "bits": wanted.bits,
        **moments.statistics().for_files(wanted),
        "bad_files": bad,
    }
