"""How much memory a set's pictures take once they are decoded."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from ....common.workers import Workers
from ..decode import open_picture
from ..pixels import BadImage
from ..reader import Reader

SAMPLE = 128


@dataclass(frozen=True)
class Footprint:
    """Estimates, in bytes."""

    total: int
    mean: int
    largest: int


def _area(data: bytes) -> int:
    picture = open_picture(data)
    return picture.height * picture.width


# Choosing a loader makes several for one reader.
_estimates: WeakKeyDictionary[Reader, Footprint] = WeakKeyDictionary()


def estimate_footprint(reader: Reader, threads: int) -> Footprint:
    if reader not in _estimates:
        _estimates[reader] = _estimate(reader, Workers(threads))
    return _estimates[reader]


def _estimate(reader: Reader, workers: Workers) -> Footprint:
    """Ranks the files by length, reads some headers, and interpolates between them.

    The sample is densest among the longest files, as a few large pictures can outweigh all the others.
    """
    source = reader.source
    by_length = np.argsort(-source.sizes(), kind="stable")
    spread = np.r_[np.linspace(1, len(source), SAMPLE), np.geomspace(1, len(source), SAMPLE)]
    ranks = np.unique(spread.round().astype(int) - 1)
    results = source.map(_area, by_length[ranks].tolist(), workers)
    areas = {rank: area for rank, (_, area) in zip(ranks, results, strict=True) if not isinstance(area, BadImage)}
    if not areas:  # the reader reports the bad files
        return Footprint(0, 0, 0)
    pixel_bytes = reader.format.channels * reader.format.dtype.itemsize
    sizes = np.interp(np.arange(len(source)), list(areas), list(areas.values())) * pixel_bytes
    return Footprint(int(sizes.sum()), int(sizes.mean()), int(sizes.max()))
