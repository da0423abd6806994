"""Curating a set of images: copies go first, and then the common kinds are thinned out. Labels play no part."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..common.workers import Workers
from ..pipelines.images.decode import open_picture
from ..pipelines.images.pixels import BadImage, PixelFormat
from ..pipelines.images.sources import Source
from .balancing import balanced_rows
from .duplicates import CopyFinder
from .features import Ids


class Selection(NamedTuple):
    """Each readable image is in exactly one of these."""

    kept: Ids
    originals: dict[int, int]  # for each copy, the image that stands for it
    thinned: Ids


def select_images(
    source: Source, ids: Ids, features: Tensor, pixel_format: PixelFormat, keep: float, seed: int
) -> Selection:
    """Of the images that have these ids and features. `keep` is a share of the distinct ones, or above 1 a number."""
    originals = _find_originals(CopyFinder(source, ids, features, pixel_format), source, ids)
    distinct = np.flatnonzero(~np.isin(ids, list(originals)))
    count = round(keep if keep > 1 else max(keep * len(distinct), 1))
    kept = distinct[balanced_rows(features[distinct], count, seed)]
    return Selection(ids[kept], originals, ids[np.setdiff1d(distinct, kept)])


def _find_originals(finder: CopyFinder, source: Source, ids: Ids) -> dict[int, int]:
    """An image goes only if it is a copy of one that stays, so a slow pan does not shrink to a single frame.

    One search finds only some of the pairs in a large group, so those that stay are searched again.
    """
    originals: dict[int, int] = {}
    rows = np.arange(len(ids))
    while len(rows) > 1:
        partners = defaultdict(list)
        for first, second, _ in finder.pairs(rows):
            partners[first].append(second)
            partners[second].append(first)
        staying = []
        for image in _best_first(source, sorted(partners)):
            if image not in originals:
                staying.append(image)
                originals |= {copy: image for copy in partners[image] if copy not in originals}
        rows = np.searchsorted(ids, sorted(staying))
    for copy in reversed(originals):  # an image that stayed in one search may have gone in a later one
        originals[copy] = originals.get(originals[copy], originals[copy])
    return originals


def _best_first(source: Source, images: list[int]) -> list[int]:
    """The most pixels, and then the largest file, which is the least compressed."""

    def quality(file: bytes) -> tuple[int, int]:
        picture = open_picture(file)
        return picture.height * picture.width, len(file)

    measured = source.map(quality, images, Workers())
    qualities = {image: (0, 0) if isinstance(found, BadImage) else found for image, found in measured}
    return sorted(images, key=qualities.__getitem__, reverse=True)
