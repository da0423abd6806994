"""The plan: a step's images, boxes and colours as a pure function of (seed, step, place, view).

Every loader, thread count and process count therefore sees the same views, and none has state to save.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..order import Order
from ..randomness import Purpose, uniform
from . import boxes, colours
from .views import View


@dataclass(frozen=True)
class StepPlan:
    step: int
    ids: NDArray[np.int64]  # (images,)
    rules: NDArray[np.float32]  # (images, views, boxes.RULE_LENGTH)
    colours: NDArray[np.float32]  # (views, images, colours.COLUMNS)


def plan_step(order: Order, views: Sequence[View], step: int, rgb: bool = True) -> StepPlan:
    counts = np.cumsum([view.count for view in views])
    draws = uniform(
        Purpose.VIEWS,
        order.seed,
        step,
        order.places[:, None],
        np.arange(counts[-1])[:, None, None],
        np.arange(boxes.DRAWS + colours.DRAWS),
    )
    rules = []
    rows = []
    for view, own in zip(views, np.split(draws, counts[:-1]), strict=True):
        rules.append(boxes.random_rules(view, own[..., : boxes.DRAWS]))
        rows.append(colours.random_colours(view, own[..., boxes.DRAWS :], rgb))
    by_image = np.ascontiguousarray(np.concatenate(rules).swapaxes(0, 1))
    return StepPlan(step, order.ids(step), by_image, np.concatenate(rows))


def plan_unaugmented(step: int, ids: NDArray[np.int64], rules: Sequence[NDArray[np.float32]]) -> StepPlan:
    """A view for each rule, cut alike from every image."""
    rows = np.zeros((len(rules), len(ids), colours.COLUMNS), np.float32)
    return StepPlan(step, ids, np.tile(rules, (len(ids), 1, 1)), rows)
