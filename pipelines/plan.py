"""The plan: a step's images, boxes and colours as a pure function of (seed, step, place, view).

Every loader, thread count and process count therefore sees the same views, and none has state to save.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import UserError
from . import boxes, colours
from .randomness import Purpose, derived_seed, uniform
from .views import View


@dataclass(frozen=True)
class StepPlan:
    step: int
    ids: NDArray[np.int64]  # (images,)
    rules: NDArray[np.float32]  # (images, views, boxes.RULE_LENGTH)
    colours: NDArray[np.float32]  # (views, images, colours.COLUMNS)


class Order:
    """A fresh shuffle of the whole set each epoch, cut into full batches. Ranks take contiguous slices."""

    def __init__(self, size: int, batch_size: int, seed: int, rank: int = 0, ranks: int = 1) -> None:
        if batch_size > size:
            raise UserError(
                f"The batch size is {batch_size}, but the data has only {size}. Lower --batch-size."
            )
        if batch_size % ranks:
            raise UserError(f"The global batch size, {batch_size}, does not divide among {ranks} processes.")
        self.size, self.batch_size, self.seed, self.rank = size, batch_size, seed, rank
        self.steps_per_epoch = size // batch_size
        share = batch_size // ranks
        self.places = np.arange(rank * share, (rank + 1) * share)
        self._epoch, self._shuffled = -1, np.empty(0, np.int64)

    def ids(self, step: int) -> NDArray[np.int64]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            generator = np.random.default_rng(derived_seed(Purpose.ORDER, self.seed, epoch))
            self._epoch, self._shuffled = epoch, generator.permutation(self.size)
        return self._shuffled[batch * self.batch_size + self.places]

    def begin(self, step: int) -> int:
        """Reseed torch for this step and rank, and return the step's seed that all ranks share."""
        seed = derived_seed(Purpose.TORCH, self.seed, step, self.rank)
        torch.default_generator.manual_seed(
            seed
        )  # torch.manual_seed records a stack trace for each idle device type
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        return derived_seed(Purpose.SHARED, self.seed, step)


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
    rules, rows = [], []
    for view, own in zip(views, np.split(draws, counts[:-1]), strict=True):
        rules.append(boxes.random_rules(view, own[..., : boxes.DRAWS]))
        rows.append(colours.random_colours(view, own[..., boxes.DRAWS :], rgb))
    by_image = np.ascontiguousarray(np.concatenate(rules).swapaxes(0, 1))
    return StepPlan(step, order.ids(step), by_image, np.concatenate(rows))


def plan_centres(ids: NDArray[np.int64], batch_size: int, share: float) -> Iterator[StepPlan]:
    """One unaugmented centre crop of each image, in order, for evaluation."""
    for step, start in enumerate(range(0, len(ids), batch_size)):
        batch = ids[start : start + batch_size]
        rules = np.tile(boxes.centre_rule(share), (len(batch), 1, 1))
        yield StepPlan(step, batch, rules, np.zeros((1, len(batch), colours.COLUMNS), np.float32))
