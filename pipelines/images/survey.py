"""What a data set is like: judged from a fixed sample before a run, or counted in full by `viewmill scan`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...common.errors import UserError
from ...common.progress import Progress
from ...common.workers import Workers
from ..randomness import sample_ids
from .decode import open_picture
from .pixels import BadImage, PixelFormat
from .sources import UNLABELLED, Source

SAMPLE = 256
THUMBNAIL = 128  # statistics are taken from about this many pixels a side


@dataclass(frozen=True)
class Survey:
    format: PixelFormat
    mean_pixels: float


@dataclass(frozen=True)
class Statistics:
    """Per band, on a scale where the format's white is 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def _header(data: bytes) -> tuple[PixelFormat, int]:
    picture = open_picture(data)
    return (PixelFormat(picture.channels, picture.bits), picture.height * picture.width)


def survey(source: Source, workers: Workers, channels: int | None = None, bits: int | None = None) -> Survey:
    """The commonest channels and depth win, except that any colour makes a grey set RGB."""
    results = list(source.map(_header, sample_ids(len(source), SAMPLE), workers))
    headers = [header for _, header in results if not isinstance(header, BadImage)]
    if not headers:
        image, fault = results[0]
        raise UserError(f"No image in {source.path} can be read. {source.name(image)}: {fault}.")
    formats, areas = zip(*headers, strict=True)
    bands = Counter(found.channels for found in formats)
    channels = channels or bands.most_common(1)[0][0] if channels or set(bands) - {1, 3} else max(bands)
    bits = bits or Counter(found.bits for found in formats).most_common(1)[0][0]
    if bits > 16:
        raise UserError(
            f"{source.path} holds floating-point or 32-bit images, which have no agreed range. "
            "Scale them to 16-bit integers first."
        )
    return Survey(PixelFormat(channels, bits), float(np.mean(areas)))


class _Moments:
    """Band statistics in which every picture weighs the same."""

    def __init__(self, wanted: PixelFormat) -> None:
        self.wanted, self._count, self._sums = wanted, 0, np.zeros((2, wanted.channels))

    def of(self, data: bytes) -> tuple[Any, tuple[int, int, PixelFormat]]:
        picture = open_picture(data)
        pixels, _ = picture.decode(self.wanted, min(picture.height, picture.width) / THUMBNAIL)
        stride = max(min(pixels.shape[:2]) // THUMBNAIL, 1)
        bands = pixels[::stride, ::stride].reshape(-1, self.wanted.channels).T.astype(np.float64, order="C")
        bands /= self.wanted.white
        moments = np.stack([bands.mean(1), np.square(bands).mean(1)])
        return moments, (picture.width, picture.height, PixelFormat(picture.channels, picture.bits))

    def add(self, moments: Any) -> None:
        self._count += 1
        self._sums += moments

    def statistics(self) -> Statistics:
        mean, square = self._sums / max(self._count, 1)
        std = np.sqrt(np.maximum(square - mean**2, 0))
        # A band that never varies, such as a mask, must not have its rounding noise blown up.
        return Statistics(tuple(mean.tolist()), tuple(np.maximum(std, 1 / self.wanted.white).tolist()))


def measure(source: Source, wanted: PixelFormat, workers: Workers) -> Statistics:
    moments = _Moments(wanted)
    for _, result in source.map(moments.of, sample_ids(len(source), SAMPLE), workers):
        if not isinstance(result, BadImage):
            moments.add(result[0])
    return moments.statistics()


def _spread(values: Iterable[int]) -> dict[str, int]:
    return dict(
        zip(("min", "median", "max"), np.percentile(list(values), [0, 50, 100]).astype(int).tolist(), strict=True)
    )


def scan(source: Source, workers: Workers) -> dict[str, Any]:
    """Decode every file."""
    moments = _Moments(survey(source, workers).format)
    widths, heights, bad = [], [], {}
    formats: Counter[str] = Counter()
    with Progress("scanning", len(source)) as progress:
        for image, result in source.map(moments.of, range(len(source)), workers):
            if isinstance(result, BadImage):
                bad[source.name(image)] = str(result)
            else:
                moments.add(result[0])
                width, height, found = result[1]
                widths.append(width)
                heights.append(height)
                formats[str(found)] += 1
            if image % 64 == 0:
                progress.update(image)
    statistics = moments.statistics()
    counts = np.bincount(source.labels[source.labels != UNLABELLED], minlength=len(source.classes))
    return {
        "files": len(source),
        "images": len(widths),
        "bytes": int(source.sizes().sum()),
        "classes": dict(zip(source.classes, counts.tolist(), strict=True)),
        "width": _spread(widths or [0]),
        "height": _spread(heights or [0]),
        "formats": dict(formats.most_common()),
        "channels": moments.wanted.channels,
        "bits": moments.wanted.bits,
        "mean": statistics.mean,
        "std": statistics.std,
        "bad_files": bad,
    }
