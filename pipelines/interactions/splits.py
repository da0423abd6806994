"""Holding out a share of each user's pairs, for validation and for a test."""

import numpy as np

from ...common.errors import UserError
from ..randomness import Purpose, derived_seed
from ..tables.account import Mask
from .files import PairFile, Pairs


def split_pairs(file: PairFile, val_share: float, test_share: float, seed: int) -> tuple[PairFile, Pairs | None]:
    """The pairs to train on, and those for validation. The test's are in neither.

    A user's pairs are put in the order of their times, or else in a random one. The last go to the test, and those
    before them to validation. The first is always trained on. The order of the file's rows makes no difference.
    """
    users = file.pairs.users.codes
    generator = np.random.default_rng(derived_seed(Purpose.SAMPLE, seed))
    shuffled = file.pairs.keys().argsort()[generator.permutation(len(users))]
    times = np.zeros(len(users)) if file.times is None else file.times
    order = shuffled[np.lexsort((times[shuffled], users[shuffled]))]

    counts = np.bincount(users)
    later = np.empty_like(users)  # for each pair, the number of its user's pairs that follow it
    later[order] = counts.cumsum().repeat(counts) - 1 - np.arange(len(users))
    # Rounding at random keeps the shares right among users with few pairs.
    rounding = generator.random(len(counts))

    def last(share: float) -> Mask:
        return later < np.minimum(np.floor(share * counts + rounding), counts - 1)[users]

    tested = last(test_share)
    validated = last(test_share + val_share) & ~tested
    if (val_share and not validated.any()) or (test_share and not tested.any()):
        raise UserError("The users have too few pairs to hold any out. Leave out --split, or raise its shares.")
    validation = file.pairs.at(validated) if val_share else None
    train = file.without(tested, "held out for the test").without(validated[~tested], "held out for validation")
    return train, validation
