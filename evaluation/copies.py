"""Finding the images that two sets share, by content: a shrunk or re-encoded copy counts too.

Thumbnails propose a few pairs, and only those are decoded again and compared in detail.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..common.workers import Workers
from ..pipelines.images.colours import LUMA
from ..pipelines.images.decode import open_picture
from ..pipelines.images.picture import Picture
from ..pipelines.images.pixels import BadImage, PixelFormat
from ..pipelines.images.resize.cpu import resize_box
from ..pipelines.images.sources import Source
from .features import Ids
from .knn import nearest

THUMBNAIL_SIDE = 8
THUMBNAIL_COLOUR_SIDE = 2
NEIGHBOURS = 8
COMPARED_NEIGHBOURS = 2
SEARCHED_ROWS = 4096  # at once
# A copy is much nearer than the other neighbours are. Look-alikes, such as handwritten ones, come in crowds.
NEIGHBOUR_RATIO = 0.6
FARTHEST_COPY = 0.5  # between thumbnails, whose unit is the data's deviation
ROUNDING = 0.005

COMPARED_SIDE = 128
# The tolerances allow for JPEG of about quality 50 and up.
OVERALL_TOLERANCE = 0.8  # of the pictures' contrast; unrelated textures differ by 1.4
ROUNDING_LEVELS = 0.5
PATCH_TOLERANCE = 0.3  # of their contrast
PATCH_LEVELS = 5  # allowed however faint the pictures are
PATCH_SIDE = 4
DISTINCTIVE_SIDE = 40  # smaller pictures look alike by chance, so their patches must agree more closely
COLOUR_TOLERANCE = 0.12  # of white; JPEG keeps colour less exactly than brightness
COLOUR_PATCH_SIDE = 8


def thumbnails(views: Tensor) -> Tensor:
    """Colour is kept more coarsely than brightness, as JPEG keeps it."""
    small = F.adaptive_avg_pool2d(views, THUMBNAIL_SIDE)
    grey = brightness(small).mean(1)
    colour = F.adaptive_avg_pool2d(small, THUMBNAIL_COLOUR_SIDE)
    return torch.cat([grey.flatten(1), colour.flatten(1)], 1)


def brightness(images: Tensor) -> Tensor:
    """The luma of RGB images. Other bands are left as they are."""
    if images.shape[1] != len(LUMA):
        return images
    return (images * images.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)


@dataclass(frozen=True)
class Thumbnails:
    """Of the images of `source` that have these ids."""

    source: Source
    ids: Ids
    pixels: Tensor

    def rows(self, chosen: NDArray[np.bool_]) -> "Thumbnails":
        return Thumbnails(self.source, self.ids[chosen], self.pixels[torch.from_numpy(chosen)])


def has_copy(images: Thumbnails, others: Thumbnails, pixel_format: PixelFormat) -> NDArray[np.bool_]:
    """For each of `images`, whether the same picture is among `others`."""
    found = np.zeros(len(images.ids), bool)
    if not len(images.ids) or not len(others.ids):
        return found
    neighbours, likely = _likely_copies(images.pixels, others.pixels)

    def confirm(first: int, stop: int) -> None:
        for row in proposed[first:stop]:
            try:
                data = images.source.read(int(images.ids[row]))
                candidates = map(others.source.read, others.ids[neighbours[row, likely[row]]].tolist())
                found[row] = any(same_picture(data, candidate, pixel_format) for candidate in candidates)
            except BadImage:  # it has gone bad since its thumbnail was made
                continue

    proposed = np.flatnonzero(likely.any(1))
    if len(proposed):
        Workers().run(confirm, len(proposed))
    return found


def _likely_copies(pixels: Tensor, others: Tensor) -> tuple[Ids, NDArray[np.bool_]]:
    """The rows of each thumbnail's nearest others, and which of those are near enough to be copies."""
    # With a large constant appended, the cosine ranks near thumbnails as their distance does.
    constant = 2 * pixels.shape[1] ** 0.5
    _, neighbours = nearest(F.pad(others, (0, 1), value=constant), F.pad(pixels, (0, 1), value=constant), NEIGHBOURS)
    blocks = zip(pixels.split(SEARCHED_ROWS), neighbours.split(SEARCHED_ROWS), strict=True)
    distances = torch.cat([(others[rows] - block[:, None]).square().mean(2).sqrt() for block, rows in blocks])
    distances, order = distances.sort(1)
    likely = distances <= FARTHEST_COPY
    if len(others) >= NEIGHBOURS:
        likely &= distances <= NEIGHBOUR_RATIO * distances[:, -1:] + ROUNDING
    neighbours = neighbours.gather(1, order)
    return neighbours[:, :COMPARED_NEIGHBOURS].cpu().numpy(), likely[:, :COMPARED_NEIGHBOURS].cpu().numpy()


def same_picture(first: bytes, second: bytes, pixel_format: PixelFormat) -> bool:
    """Whether two files differ by no more than resizing and lossy compression would make them."""
    if first == second:
        return True
    pictures = [open_picture(first), open_picture(second)]
    smaller = min(pictures, key=lambda picture: picture.height * picture.width)
    scale = min(COMPARED_SIDE / min(smaller.height, smaller.width), 1)
    height = round(smaller.height * scale)
    width = round(smaller.width * scale)
    both = torch.stack([resized(picture, height, width, pixel_format) for picture in pictures])

    if largest_patch(both[0] - both[1], COLOUR_PATCH_SIDE) > COLOUR_TOLERANCE * pixel_format.white:
        return False
    both = brightness(both)
    difference = both[0] - both[1]
    contrast = float(both.var((2, 3), correction=0).mean().sqrt())
    if difference.square().mean().sqrt() > OVERALL_TOLERANCE * contrast + ROUNDING_LEVELS:
        return False
    distinctiveness = min(min(height, width) / DISTINCTIVE_SIDE, 1)
    return largest_patch(difference, PATCH_SIDE) <= max(PATCH_TOLERANCE * distinctiveness * contrast, PATCH_LEVELS)


def resized(picture: Picture, height: int, width: int, pixel_format: PixelFormat) -> Tensor:
    """(channels, height, width), in levels."""
    pixels, factor = picture.decode(pixel_format, reduction=min(picture.height / height, picture.width / width) / 2)
    whole = np.array([0, 0, picture.width / factor, picture.height / factor], np.float32)
    small = np.empty((height, width, pixels.shape[2]), pixels.dtype)
    resize_box(pixels, whole, small)
    return torch.from_numpy(small.astype(np.float32)).permute(2, 0, 1)


def largest_patch(difference: Tensor, side: int) -> float:
    """The largest mean difference in a square patch. Compression noise averages out there, and a real change stays."""
    return float(F.avg_pool2d(difference, min(side, *difference.shape[1:]), stride=1).abs().max())
