"""Finding the copies within a set: resized, recompressed or slightly cropped.

No cosine separates copies from look-alikes for every encoder and set. So near features only propose pairs, as do some
plain descriptions of the pixels. Each pair is then lined up, and the pixels decide.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ..common.progress import Progress
from ..common.workers import Workers
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.decode import open_picture
from ..pipelines.images.pixels import BadImage, PixelFormat
from ..pipelines.images.sources import Source
from .alignment import Alignment, agreement, blurred, centres, refine, variance, warped
from .copies import COLOUR_PATCH_SIDE, COLOUR_TOLERANCE, PATCH_SIDE, brightness, largest_patch, resized
from .features import Ids, map_all, scoring_function
from .search import neighbour_pairs

BLOCK = 512  # pictures or pairs at once
NEIGHBOURS = 4  # that each description proposes for an image
MINIATURE_SIDE = 32
LAYOUT_SIDE = 8
INK_REACH = 2.2  # in deviations from the ink's centre
QUANTILES = 8
PALETTE_OFFSET = 2

# The side in pixels, the steps of alignment, and the least agreement of a pair that goes on.
STAGES = ((8, 5, 0.8), (16, 4, 0.85), (32, 2, 0.85))
COMPARED_SIDE = 96
DETAIL_SIDE = 5  # detail is what differs from the mean of this many pixels around it
LEAST_OVERLAP = 0.7
LEAST_DETAIL_AGREEMENT = 0.7
PATCH_TOLERANCE = 0.6  # of the pictures' contrast
PATCH_LEVELS = 2  # more, for the noise of compression


class Pair(NamedTuple):
    """Two copies, by their ids."""

    first: int
    second: int
    similarity: float


class Duplicate(NamedTuple):
    first: str
    second: str
    similarity: float  # the agreement of their pixels, once they are lined up
    group: int  # pairs that are linked by their images have the same number


class Miniatures(NamedTuple):
    """Of whole pictures, with black at 0 and white at 1."""

    grey: Tensor
    layouts: Tensor
    ink_layouts: Tensor
    palettes: Tensor


class CopyFinder:
    """Among the readable images of a set, which have these ids and features."""

    def __init__(self, source: Source, ids: Ids, features: Tensor, pixel_format: PixelFormat) -> None:
        self._source = source
        self._ids = ids
        self._features = features
        self._format = pixel_format
        self._miniatures = _read_miniatures(source, ids, pixel_format)

    def pairs(self, rows: Ids) -> list[Pair]:
        """Within these rows of `ids`. In a large group of copies, not every pair is found."""
        found = []
        blocks = self._propose(rows).split(BLOCK)
        with Progress("comparing", len(blocks)) as progress:
            for done, confirmed in enumerate(Workers().map(self._confirm, blocks), 1):
                found += confirmed
                progress.update(done)
        return found

    def _propose(self, rows: Ids) -> Tensor:
        features = self._features[rows]
        features -= features.mean(0)
        miniatures = self._miniatures
        descriptions = [features, miniatures.layouts[rows], miniatures.ink_layouts[rows], miniatures.palettes[rows]]
        pairs = torch.cat([neighbour_pairs(points.to(features.device), NEIGHBOURS) for points in descriptions])
        shape = len(rows), len(rows)
        distinct = np.unique(np.ravel_multi_index(tuple(pairs.numpy().T), shape))
        return torch.from_numpy(rows[np.stack(np.unravel_index(distinct, shape), 1)])

    def _confirm(self, pairs: Tensor) -> list[Pair]:
        pairs, alignment = _line_up(self._miniatures.grey, pairs, self._format.white)
        confirmed = []
        for row, (first, second) in enumerate(self._ids[pairs.numpy()].tolist()):
            try:
                files = self._source.read(first), self._source.read(second)
                similarity = _compare(*files, alignment.rows(slice(row, row + 1)), self._format)
            except BadImage:  # it has gone bad since it was embedded
                continue
            if similarity is not None:
                confirmed.append(Pair(first, second, similarity))
        return confirmed


def find_duplicates(encoder: ImageEncoder, source: Source, device: torch.device) -> tuple[list[Duplicate], int]:
    """The pairs of copies, and the number of images that could be read."""
    pixel_format = encoder.preprocessing.for_data(source).format
    ids, features = map_all(encoder, source, device, scoring_function(encoder, device))
    found = CopyFinder(source, ids, features, pixel_format).pairs(np.arange(len(ids)))
    return _grouped(found, source), len(ids)


def _read_miniatures(source: Source, ids: Ids, pixel_format: PixelFormat) -> Miniatures:
    def read(image: int) -> Tensor:
        try:
            return resized(open_picture(source.read(image)), MINIATURE_SIDE, MINIATURE_SIDE, pixel_format)
        except BadImage:  # `_confirm` leaves it out
            return torch.zeros(pixel_format.channels, MINIATURE_SIDE, MINIATURE_SIDE)

    def describe(block: Tensor) -> Miniatures:
        pictures = torch.stack([read(image) for image in block.tolist()]) / pixel_format.white
        grey = brightness(pictures).mean(1)
        return Miniatures(grey.half(), _layout(grey), _layout(_centred_on_ink(grey)), _palette(pictures, grey))

    blocks = Workers().map(describe, torch.from_numpy(ids).split(BLOCK))
    return Miniatures(*map(torch.cat, zip(*blocks, strict=True)))


def _layout(grey: Tensor) -> Tensor:
    small = blurred(grey, LAYOUT_SIDE).flatten(1)
    return small - small.mean(1, keepdim=True)


def _centred_on_ink(grey: Tensor) -> Tensor:
    """A drawing, or an object on a plain ground, then looks the same however its margins were cropped."""
    ink = (grey - grey.flatten(1).median(1).values[:, None, None]).abs()
    profiles = F.normalize(torch.stack([ink.sum(1), ink.sum(2)], 1), p=1, dim=2)
    points = centres(MINIATURE_SIDE)
    middle = profiles @ points
    deviation = (profiles * (points - middle[..., None]) ** 2).sum(2).sqrt()
    return warped(grey, Alignment(INK_REACH * deviation, middle), MINIATURE_SIDE)[0]


def _palette(pictures: Tensor, grey: Tensor) -> Tensor:
    """Quantiles of brightness and colour, which a crop hardly changes."""
    bands = torch.cat([grey[:, None], 2 * (pictures - grey[:, None])], 1).flatten(2)
    quantiles = F.adaptive_avg_pool1d(bands.sort().values, QUANTILES).flatten(1)
    return F.pad(quantiles, (0, 1), value=PALETTE_OFFSET)  # so that the cosine tells dark from bright


def _line_up(grey: Tensor, pairs: Tensor, white: int) -> tuple[Tensor, Alignment]:
    """The pairs whose miniatures can be made to agree, and how."""
    alignment = Alignment.identity(len(pairs))
    for side, steps, least_agreement in STAGES:
        if not len(pairs):
            break
        first, second = white * grey[pairs.T].float()
        alignment, agreements = refine(first, second, alignment, side, steps)
        kept = agreements >= least_agreement
        pairs = pairs[kept]
        alignment = alignment.rows(kept)
    return pairs, alignment


def _compare(first_file: bytes, second_file: bytes, alignment: Alignment, pixel_format: PixelFormat) -> float | None:
    """The agreement of two files, or None if they differ by more than cropping, resizing and compression explain."""
    if first_file == second_file:
        return 1.0
    pictures = [open_picture(first_file), open_picture(second_file)]
    shortest = min(min(picture.height, picture.width) for picture in pictures)
    side = max(min(shortest, COMPARED_SIDE), LAYOUT_SIDE)
    both = torch.stack([resized(picture, side, side, pixel_format) for picture in pictures])
    grey = brightness(both).mean(1)
    alignment, overall = refine(grey[:1], grey[1:], alignment, side, steps=2)
    if alignment.overlap() < LEAST_OVERLAP:
        return None

    first, second = blurred(both, side)
    second, weights = warped(second, alignment.rows(torch.zeros(len(second), dtype=torch.long)), side)
    weights = weights[:1]
    if largest_patch((first - second) * weights, COLOUR_PATCH_SIDE) > COLOUR_TOLERANCE * pixel_format.white:
        return None
    first, second = brightness(torch.stack([first, second])).mean(1).split(1)
    contrast = float(variance(first, weights).sqrt())
    if largest_patch((first - second) * weights, PATCH_SIDE) > PATCH_TOLERANCE * contrast + PATCH_LEVELS:
        return None
    if agreement(_detail(first), _detail(second), weights) < LEAST_DETAIL_AGREEMENT:
        return None
    return round(float(overall), 4)


def _detail(grey: Tensor) -> Tensor:
    """Unrelated pictures may share their broad shapes, such as a horizon, but not this."""
    return grey - F.avg_pool2d(grey, DETAIL_SIDE, stride=1, padding=DETAIL_SIDE // 2, count_include_pad=False)


def _grouped(found: list[Pair], source: Source) -> list[Duplicate]:
    if not found:
        return []
    firsts, seconds, _ = zip(*found, strict=True)
    links = coo_array((np.ones(len(found)), (firsts, seconds)), shape=(len(source), len(source)))
    _, components = connected_components(links, directed=False)
    _, groups = np.unique(components[list(firsts)], return_inverse=True)
    duplicates = [
        Duplicate(source.name(first), source.name(second), similarity, group + 1)
        for (first, second, similarity), group in zip(found, groups.tolist(), strict=True)
    ]
    return sorted(duplicates, key=lambda duplicate: duplicate.group)
