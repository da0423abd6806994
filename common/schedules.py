"""Values that change over a run, as pure functions of the step."""

import math
from collections.abc import Callable

Curve = Callable[[float, float, float], float]  # from a start, an end and a progress between 0 and 1


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def warmup_then_decay(
    step: int, steps: int, warmup: int, first: float = 0.0, final: float = 0.0, decay: Curve = cosine
) -> float:
    """The share of the peak learning rate. It rises from `first` for `warmup` steps, then falls to `final`."""
    if step < warmup:
        return linear(first, 1.0, (step + 1) / warmup)
    return decay(1.0, final, (step - warmup) / max(steps - warmup, 1))
