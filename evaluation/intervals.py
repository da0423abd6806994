"""Scores with their sample counts and 95% intervals.

A result stays a flat mapping of plain numbers: the score `top1` comes with `top1_low`, `top1_high` and `top1_samples`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtrit

UPPER_QUANTILE = 0.975
RESAMPLES = 1000
DETAILS = ("_low", "_high", "_samples")
Result = dict[str, object]  # scores, counts and notes, all of which JSON can hold


@dataclass(frozen=True)
class Estimate:
    """A score, its 95% interval, and the number of samples that it was measured on."""

    value: float
    low: float
    high: float
    samples: int

    def percent(self) -> "Estimate":
        return Estimate(100 * self.value, 100 * self.low, 100 * self.high, self.samples)

    def named(self, name: str) -> dict[str, float]:
        """The entries that stand for this score in a result."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high, f"{name}_samples": self.samples}

    def __str__(self) -> str:
        return f"{self.value:.4g} (95% interval {self.low:.4g} to {self.high:.4g}, n = {self.samples:,})"


def share(hits: float, samples: int) -> Estimate:
    """The share `hits / samples`, from 0 to 1, with Wilson's interval."""
    value = hits / samples
    low, high = wilson_interval(value, samples)
    return Estimate(value, low, high, samples)


def wilson_interval(value: float, samples: float) -> tuple[float, float]:
    weight = float(ndtri(UPPER_QUANTILE)) ** 2 / samples
    centre = (value + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * value * (1 - value) + weight**2 / 4) / (1 + weight)
    # Rounding must not put a share of exactly 0 or 1 outside its own interval.
    low = min(max(centre - margin, 0.0), value)
    high = max(min(centre + margin, 1.0), value)
    return low, high


def mean(values: ArrayLike, bounds: tuple[float, float] = (0.0, 1.0)) -> Estimate:
    """The mean of one value for each sample, with Student's interval. `bounds` are the values' possible range."""
    array = np.asarray(values, dtype=np.float64)
    value = float(array.mean())
    lowest, highest = bounds
    if len(array) < 2:
        return Estimate(value, lowest, highest, len(array))
    standard_error = array.std(ddof=1) / math.sqrt(len(array))
    margin = float(stdtrit(len(array) - 1, UPPER_QUANTILE) * standard_error)
    return Estimate(value, max(value - margin, lowest), min(value + margin, highest), len(array))


def bootstrap(statistic: Callable[[NDArray[np.int64]], float], samples: int, resamples: int = RESAMPLES) -> Estimate:
    """Any score, with a seeded bootstrap interval. `statistic` computes it from the samples with the given numbers."""
    return bootstrap_several(lambda rows: {"score": statistic(rows)}, samples, resamples)["score"]


def bootstrap_several(
    statistics: Callable[[NDArray[np.int64]], Mapping[str, float]], samples: int, resamples: int = RESAMPLES
) -> dict[str, Estimate]:
    """Like `bootstrap`, for scores that are computed together.

    Repeated samples bias some scores, such as NMI, so the resampled scores are shifted to have the score as median.
    """
    generator = np.random.default_rng(0)
    draws = [statistics(generator.integers(samples, size=samples)) for _ in range(resamples)]
    estimates = {}
    for name, value in statistics(np.arange(samples)).items():
        resampled = [draw[name] for draw in draws]
        low, median, high = np.nanquantile(resampled, [1 - UPPER_QUANTILE, 0.5, UPPER_QUANTILE])
        shifted = value + (np.array([low, high]) - median)
        lowest = np.nanmin(resampled)
        highest = np.nanmax(resampled)
        if lowest <= value <= highest:  # a slight shift must not carry the interval past a limit such as 100%
            shifted = shifted.clip(lowest, highest)
        estimates[name] = Estimate(float(value), float(shifted[0]), float(shifted[1]), samples)
    return estimates


def entries(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Several scores as one result."""
    return {key: number for name, estimate in estimates.items() for key, number in estimate.named(name).items()}


def is_detail(name: str, result: Mapping[str, object]) -> bool:
    """Whether this entry is the count or a bound of another entry's score."""
    return any(name.endswith(suffix) and name.removesuffix(suffix) in result for suffix in DETAILS)


def readable(result: Mapping[str, object]) -> dict[str, str]:
    """A flat result for people: the text of each entry, with each score's interval and count beside it."""
    texts = {}
    for name, value in result.items():
        if is_detail(name, result):
            continue
        low, high, samples = (result.get(name + suffix) for suffix in DETAILS)
        if not isinstance(value, float):
            texts[name] = str(value)
        elif isinstance(low, float) and isinstance(high, float) and isinstance(samples, int | float):
            texts[name] = str(Estimate(value, low, high, int(samples)))
        else:
            texts[name] = f"{value:.4g}"
    return texts
