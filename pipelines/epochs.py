"""Which samples each rank takes in a loop of the user's, whose batch size counts those of one rank."""

import copy
import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..common.errors import UserError
from .order import Order


class RankShare(NamedTuple):
    batch_size: int  # on each rank
    rank: int
    ranks: int


class Epochs(Order):
    """The trainer's order. Without `drop_last`, each epoch ends with a shorter batch of the samples that are left."""

    def __init__(self, size: int, share: RankShare, seed: int, drop_last: bool) -> None:
        each = share.batch_size if drop_last else min(share.batch_size, max(size // share.ranks, 1))
        if each * share.ranks > size:
            raise UserError(
                f"A step takes {each * share.ranks:,} images, but the data has only {size:,}. "
                "Lower `batch_size`, or give drop_last=False."
            )
        super().__init__(size, each * share.ranks, seed, share.rank, share.ranks)
        self._ranks = share.ranks
        if not drop_last:
            self.steps_per_epoch = math.ceil(size / self.batch_size)

    def order_for(self, step: int) -> Order:
        """A short batch is filled up from the epoch's start until it divides, as ranks need equal numbers."""
        left = self.size - step % self.steps_per_epoch * self.batch_size
        if left >= self.batch_size:
            return self
        each = math.ceil(left / self._ranks)
        short = copy.copy(self)
        short.places = self.rank * each + np.arange(each)
        return short

    def steps_taken(self, seen: int) -> int:
        """Of an epoch in which all ranks together have seen this many samples."""
        steps, rest = divmod(seen, self.batch_size)
        if rest or steps >= self.steps_per_epoch:
            raise UserError(
                f"The state was saved after {seen:,} images of an epoch, where no step of {self.batch_size:,} begins. "
                "Keep the batch size times the number of ranks as it was."
            )
        return steps


def evaluation_batches(size: int, share: RankShare) -> list[NDArray[np.int64]]:
    """This rank's ids, in order. No sample is repeated, and ranks have equally many batches if that can be done."""
    own = np.array_split(np.arange(size), share.ranks)[share.rank]
    batches = min(math.ceil(size / (share.ranks * share.batch_size)), len(own))
    starts = [min(batch * share.batch_size, len(own) - batches + batch) for batch in range(batches)]
    return [own[start:stop] for start, stop in pairwise([*starts, len(own)])]
