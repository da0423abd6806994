"""An SVM for cross-validation: many fits on parts of one RBF kernel, each starting from the last one's solution.

It solves the problem that scikit-learn's SVC does, to the same tolerance, by sequential minimal optimisation with
second-order choice of pairs (Fan, Chen and Lin 2005). A coefficient is a sample's α times its sign.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from ..common.jit import fast_kernel

TOLERANCE = 1e-3
# A round optimises all free coefficients, and those that most want to leave a bound, until their gap has shrunk.
ROUND_SAMPLES = 384  # from each bound
ROUND_SHRINKAGE = 0.1
STEPS_PER_SAMPLE = 100
FAR = np.float32(1e30)
LEAST_CURVATURE = np.float32(1e-12)
Kernel = NDArray[np.float32]  # of all samples, fitted or not, with ones on its diagonal
Numbers = NDArray[np.float64]
Ids = NDArray[np.int64]


def svm_predictions(kernel: Kernel, labels: Ids, fitted: Ids, scored: Ids, penalties: Sequence[float]) -> Ids:
    """(penalties, scored). Each pair of classes casts a vote, and a tie goes to the lowest class."""
    classes = np.unique(labels[fitted])
    votes = np.zeros((len(penalties), len(scored), len(classes)), np.int32)
    for first, second in combinations(range(len(classes)), 2):
        signs = np.zeros(len(labels))
        signs[fitted] = (labels[fitted] == classes[first]).astype(np.float64) - (labels[fitted] == classes[second])
        for own_votes, decisions in zip(votes, decision_path(kernel, signs, penalties), strict=True):
            own_votes[:, first] += decisions[scored] > 0
            own_votes[:, second] += decisions[scored] <= 0
    return classes[votes.argmax(2)]


def decision_path(kernel: Kernel, signs: Numbers, penalties: Sequence[float]) -> Iterator[Numbers]:
    """For each penalty, every sample's decision value. A sample whose sign is 0 is not fitted."""
    shares = np.zeros(len(signs))  # the coefficients over the penalty, which change little from one to the next
    unit_outputs = np.zeros(len(signs))
    for penalty in penalties:
        coefficients = penalty * shares
        residuals = signs - penalty * unit_outputs
        bias = _solve(kernel, coefficients, residuals, penalty * signs.clip(max=0), penalty * signs.clip(min=0))
        outputs = signs - residuals
        shares = coefficients / penalty
        unit_outputs = outputs / penalty
        yield outputs + bias


def _solve(kernel: Kernel, coefficients: Numbers, residuals: Numbers, lowest: Numbers, highest: Numbers) -> float:
    """Updates the coefficients and the residuals, which are signs − kernel @ coefficients. Gives the bias."""
    while True:
        can_rise = coefficients < highest
        can_fall = coefficients > lowest
        top = residuals[can_rise].max()
        bottom = residuals[can_fall].min()
        is_free = can_rise & can_fall
        if top - bottom < TOLERANCE:
            return float(residuals[is_free].mean() if is_free.any() else (top + bottom) / 2)
        rising = _most(residuals, can_rise & ~is_free & (residuals >= bottom))
        falling = _most(-residuals, can_fall & ~is_free & (residuals <= top))
        active = np.sort(np.concatenate([np.flatnonzero(is_free), rising, falling]))
        own = coefficients[active]
        enough = max(ROUND_SHRINKAGE * (top - bottom), 0.9 * TOLERANCE)  # the margin covers float32's rounding
        _optimise(
            _submatrix(kernel, active),
            own,
            residuals[active].astype(np.float32),
            lowest[active],
            highest[active],
            enough,
        )
        _subtract_rows(residuals, kernel, active, own - coefficients[active])
        coefficients[active] = own


def _most(values: Numbers, allowed: NDArray[np.bool_]) -> Ids:
    ids = np.flatnonzero(allowed)
    return ids[np.argsort(-values[ids], kind="stable")[:ROUND_SAMPLES]]


@fast_kernel
def _submatrix(kernel: Kernel, ids: Ids) -> Kernel:
    part = np.empty((len(ids), len(ids)), np.float32)
    for row in range(len(ids)):
        whole = kernel[ids[row]]
        for column in range(len(ids)):
            part[row, column] = whole[np.uint64(ids[column])]
    return part


@fast_kernel
def _subtract_rows(residuals: Numbers, kernel: Kernel, ids: Ids, factors: Numbers) -> None:
    for place in np.flatnonzero(factors):
        row = kernel[ids[place]]
        factor = factors[place]
        for sample in range(len(row)):
            residuals[sample] -= factor * row[sample]


@fast_kernel
def _optimise(
    kernel: Kernel,
    coefficients: Numbers,
    residuals: NDArray[np.float32],
    lowest: Numbers,
    highest: Numbers,
    enough: float,
) -> None:
    """One round. Each step moves weight between two coefficients. The loops have no branches, so they vectorise."""
    count = len(coefficients)
    zero = np.float32(0)
    # Subtracted from or added to a residual, these rule out a coefficient that is at its bound.
    rise_bars = np.where(coefficients < highest, zero, FAR)
    fall_bars = np.where(coefficients > lowest, zero, FAR)
    merits = residuals - rise_bars
    for _ in range(STEPS_PER_SAMPLE * count):
        rising = _argmax(merits)
        top = merits[rising]
        rising_row = kernel[rising]
        widest = np.int32(0)
        for sample in range(count):
            gap = max(top - residuals[sample] - fall_bars[sample], zero)
            widest = max(widest, _rank(gap))
            merits[sample] = gap * gap / max(np.float32(1) - rising_row[sample], LEAST_CURVATURE)
        if widest < _rank(enough):
            return
        falling = _argmax(merits)
        falling_row = kernel[falling]
        best = (top - residuals[falling]) / max(2 - 2 * rising_row[falling], LEAST_CURVATURE)
        room_above = highest[rising] - coefficients[rising]
        room_below = coefficients[falling] - lowest[falling]
        step = min(best, room_above, room_below)
        coefficients[rising] = highest[rising] if step == room_above else coefficients[rising] + step
        coefficients[falling] = lowest[falling] if step == room_below else coefficients[falling] - step
        for moved in (rising, falling):
            rise_bars[moved] = zero if coefficients[moved] < highest[moved] else FAR
            fall_bars[moved] = zero if coefficients[moved] > lowest[moved] else FAR
        for sample in range(count):
            residuals[sample] -= np.float32(step) * (rising_row[sample] - falling_row[sample])
            merits[sample] = residuals[sample] - rise_bars[sample]


@fast_kernel
def _argmax(values: NDArray[np.float32]) -> int:
    """In two passes, which vectorise, unlike np.argmax's one."""
    count = np.int32(len(values))
    largest = _rank(values[0])
    for place in range(count):
        largest = max(largest, _rank(values[place]))
    first = count
    for place in range(count):
        first = min(first, np.int32(place) if _rank(values[place]) == largest else count)
    return int(first)


@fast_kernel
def _rank(value: float) -> np.int32:
    """An integer that sorts as the number does. Numba vectorises the maximum of integers, and not that of floats."""
    bits = np.float32(value).view(np.int32)
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))
