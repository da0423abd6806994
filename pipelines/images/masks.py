"""Which patches a step hides. Like the rest of the plan, it is a pure function of the step's seed and the place."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..randomness import Purpose, hashed, uniform

Places = NDArray[np.int64]  # in the global batch
RECTANGLES = 16
SMALLEST_RECTANGLE = 4  # patches
WIDEST_ASPECT = 1 / 0.3
_STRATA, _VIEW, _SHAPES, _SHUFFLE = range(4)  # keep the draws apart


class BlockMasks(NamedTuple):
    """Of two views of each image, laid out as in a batch: all first views, then all second ones."""

    mask: NDArray[np.bool_]  # (2 × images, patches)
    positions: NDArray[np.int64]  # (hidden,): into the flattened mask
    weights: NDArray[np.float64]  # (hidden,): they sum to 1 in each masked view, and are 0 where positions are padding


def shuffled_patches(seed: int, places: Places, patches: int) -> NDArray[np.int64]:
    """(images, patches): a uniformly random order for each image."""
    return hashed(Purpose.MASKS, seed, _SHUFFLE, places[:, None], np.arange(patches)).argsort(1)


def block_masks(
    seed: int, places: Places, batch_size: int, grid: tuple[int, int], ratios: tuple[float, float]
) -> BlockMasks:
    """One of each image's two views loses a union of rectangles. The hidden shares are stratified over the batch.

    Neighbouring places mirror each other's share, so every step has the same number of positions.
    """
    patches = grid[0] * grid[1]
    fewest, most = (max(round(ratio * patches), 1) for ratio in ratios)
    counts = _mirrored_counts(seed, batch_size, fewest, most)[places]
    order = _rectangle_order(seed, places, counts, grid)
    hidden = order.argsort(1) < counts[:, None]

    views = (uniform(Purpose.MASKS, seed, _VIEW, places) < 0.5).astype(np.int64)
    mask = np.zeros((2, len(places), patches), np.bool_)
    mask[views, np.arange(len(places))] = hidden
    positions = np.flatnonzero(mask)
    weights = 1 / counts[positions // patches % len(places)]

    pairs, unpaired = divmod(len(places), 2)
    padding = 0, pairs * (fewest + most) + unpaired * most - len(positions)
    return BlockMasks(mask.reshape(-1, patches), np.pad(positions, padding), np.pad(weights, padding))


def _mirrored_counts(seed: int, batch_size: int, fewest: int, most: int) -> NDArray[np.int64]:
    pairs = np.arange(-(-batch_size // 2))
    strata = hashed(Purpose.MASKS, seed, _STRATA, pairs, 0).argsort()
    shares = (strata + uniform(Purpose.MASKS, seed, _STRATA, pairs, 1)) / (2 * len(pairs))
    steps = np.round(shares * (most - fewest)).astype(np.int64)
    return np.stack([fewest + steps, most - steps], 1).ravel()


def _rectangle_order(seed: int, places: Places, counts: NDArray[np.int64], grid: tuple[int, int]) -> NDArray[np.int64]:
    """Each image's patches: those of a first random rectangle, then those that a second one adds, and so on."""
    rows, columns = grid
    numbers = np.arange(RECTANGLES)
    draws = uniform(Purpose.MASKS, seed, _SHAPES, places[:, None], numbers, np.arange(4)[:, None, None])
    largest = np.maximum(counts[:, None] / 2.0**numbers, SMALLEST_RECTANGLE)  # about what is still to be hidden
    areas = SMALLEST_RECTANGLE + draws[0] * (largest - SMALLEST_RECTANGLE)
    aspects = WIDEST_ASPECT ** (2 * draws[1] - 1)
    in_rows = _random_spans(np.sqrt(areas * aspects), draws[2], rows)
    in_columns = _random_spans(np.sqrt(areas / aspects), draws[3], columns)
    covers = (in_rows[..., None] & in_columns[..., None, :]).reshape(len(places), RECTANGLES, -1)
    first_cover = np.where(covers.any(1), covers.argmax(1), RECTANGLES)
    return first_cover.argsort(1, kind="stable")


def _random_spans(lengths: NDArray[np.float64], draws: NDArray[np.float32], side: int) -> NDArray[np.bool_]:
    lengths = np.round(lengths).clip(1, side)
    starts = np.floor(draws * (side - lengths + 1))
    offsets = np.arange(side) - starts[..., None]
    return (offsets >= 0) & (offsets < lengths[..., None])
