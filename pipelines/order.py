"""Which samples each step takes, for every kind of data: a pure function of the seed and the step."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from ..common.errors import UserError
from .randomness import Purpose, derived_seed, hashed

SEEDS_AT_ONCE = 256


class Order:
    """A fresh shuffle of the whole set each epoch, cut into full batches. Ranks take contiguous slices."""

    def __init__(self, size: int, batch_size: int, seed: int, rank: int = 0, ranks: int = 1) -> None:
        if batch_size > size:
            raise UserError(f"The batch size is {batch_size}, but the data has only {size}. Lower --batch-size.")
        if batch_size % ranks:
            raise UserError(f"The global batch size, {batch_size}, does not divide among {ranks} processes.")
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        self.rank = rank
        self.steps_per_epoch = size // batch_size
        share = batch_size // ranks
        self.places = np.arange(rank * share, (rank + 1) * share)
        self._epoch = -1
        self._shuffled = np.empty(0, np.int64)

    def ids(self, step: int) -> NDArray[np.int64]:
        return self.global_ids(step)[self.places]

    def global_ids(self, step: int) -> NDArray[np.int64]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            generator = np.random.default_rng(derived_seed(Purpose.ORDER, self.seed, epoch))
            self._epoch = epoch
            self._shuffled = generator.permutation(self.size)
        return self._shuffled[(batch * self.batch_size + np.arange(self.batch_size)) % self.size]

    def begin(self, step: int) -> int:
        """Reseed torch for this step and rank, and return the step's seed that all ranks share."""
        seed, shared = _step_seeds(self.seed, self.rank, step // SEEDS_AT_ONCE)[step % SEEDS_AT_ONCE]
        torch.default_generator.manual_seed(seed)  # torch.manual_seed records a stack trace for each idle device type
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        return shared


@lru_cache(1)
def _step_seeds(seed: int, rank: int, block: int) -> list[list[int]]:
    steps = block * SEEDS_AT_ONCE + np.arange(SEEDS_AT_ONCE)
    return (np.stack([hashed(Purpose.TORCH, seed, steps, rank), hashed(Purpose.SHARED, seed, steps)], 1) >> 1).tolist()


class Sweep(Order):
    """Every sample, shuffled, in full batches. The last is filled up from the start."""

    def __init__(self, order: Order, step: int) -> None:
        ranks = order.batch_size // len(order.places)
        super().__init__(order.size, order.batch_size, derived_seed(Purpose.SWEEP, order.seed, step), order.rank, ranks)
        self.steps_per_epoch = -(-self.size // self.batch_size)
