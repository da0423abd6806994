"""Counter-based random numbers: each is a hash of its coordinates, so no generator has a state."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Purpose(IntEnum):
    """The first coordinate, which keeps unrelated draws independent."""

    ORDER = 1
    VIEWS = 2
    STAND_IN = 3
    TORCH = 4
    SHARED = 5
    SAMPLE = 6
    SWEEP = 7
    MASKS = 8


def hashed(purpose: Purpose, *coordinates: ArrayLike) -> NDArray[np.uint64]:
    """64 random bits for each combination of the coordinates, which broadcast. Mixes as SplitMix64 does."""
    state = np.zeros(1, np.uint64)
    for coordinate in (purpose, *coordinates):
        state = state + (np.atleast_1d(coordinate).astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> 30
        state *= np.uint64(0xBF58476D1CE4E5B9)
        state ^= state >> 27
        state *= np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state


def uniform(purpose: Purpose, *coordinates: ArrayLike) -> NDArray[np.float32]:
    return (hashed(purpose, *coordinates) >> 40).astype(np.float32) * np.float32(2.0**-24)


def derived_seed(purpose: Purpose, *coordinates: int) -> int:
    return int(hashed(purpose, *coordinates)[0] >> 1)


def held_out_mask(size: int, share: float) -> NDArray[np.bool_]:
    """True for that share of the samples, and the same on every call."""
    return np.random.default_rng(0).permutation(size) < share * size


def sample_ids(size: int, count: int) -> list[int]:
    """Up to `count` ids spread over a data set, rising, and the same on every call."""
    generator = np.random.default_rng(derived_seed(Purpose.SAMPLE))
    return sorted(generator.choice(size, min(size, count), replace=False).tolist())
