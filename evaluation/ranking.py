"""Recall and NDCG of a recommender's top-k lists."""

from functools import cached_property

import torch

from ..common.errors import UserError
from ..common.ragged import EMPTY
from ..models.encoders.recommender import Recommender, Scorer
from ..pipelines.interactions.files import PairFile, Pairs
from . import intervals
from .item_baselines import item_baseline

LIST_LENGTH = 20
TRAINED_ON = "the pair was trained on"
VALIDATED_ON = "the pair was used for validation"


def without_trained(file: PairFile, recommender: Recommender) -> PairFile:
    """A training item is never offered, so a pair that was trained on could only count as a miss."""
    paths = ", ".join(file.account.paths)
    pairs = file.pairs
    if (pairs.users.among(recommender.users) == EMPTY).all() or (pairs.items.among(recommender.items) == EMPTY).all():
        raise UserError(
            f"None of the users, or none of the items, in {paths} were trained on. Are its columns swapped? "
            "--columns names them."
        )
    trained = pairs.among(recommender.training_pairs)
    if trained.all():
        raise UserError(
            f"Every pair in {paths} was trained on, and a user is never offered those items again. Score pairs that "
            "were held out, or train with --split random or --split time, which holds some of one file out."
        )
    return file.without(trained, TRAINED_ON)


class HeldOutPairs:
    """Pairs to be found again. Those whose item was never trained on count, though they cannot be."""

    def __init__(self, recommender: Recommender, pairs: Pairs, masked: Pairs | None = None) -> None:
        """The items of `masked` pairs are kept out of their users' lists."""
        self._recommender = recommender
        self._users = pairs.users.distinct
        self._masked = masked
        owners = torch.from_numpy(pairs.users.codes)
        items = torch.from_numpy(pairs.items.among(recommender.items))
        self._wanted = owners.bincount()
        self._keys = (owners * len(recommender.items) + items)[items != EMPTY]

    @cached_property
    def baseline(self) -> tuple[str, Scorer]:
        return item_baseline(self._recommender.training_pairs)

    def score(self, device: torch.device, count: int = LIST_LENGTH, scorer: Scorer | None = None) -> dict[str, float]:
        """Recall and NDCG at `count`, from 0 to 1, averaged over the users. The default scorer is the model."""
        recommender = self._recommender
        recommender.backbone.to(device)
        wanted = self._wanted.to(device)
        # The last key is above all others, so that every search ends within the tensor.
        keys = torch.cat([self._keys, torch.tensor([torch.iinfo(torch.int64).max])]).sort().values.to(device)
        gains = 1 / torch.arange(2, min(count, len(recommender.items)) + 2, device=device).double().log2()
        recalls = []
        ndcgs = []
        lists = recommender.best_items(self._users, count, scorer or recommender.by_model(), self._masked)
        for places, items, scores in lists:
            ranked = places[:, None] * len(recommender.items) + items
            is_wanted = keys[torch.searchsorted(keys, ranked)] == ranked
            hits = (is_wanted & scores.isfinite()).double()
            ideal = gains.cumsum(0)[wanted[places].clamp_max(len(gains)) - 1]
            recalls.append(hits.sum(1) / wanted[places])
            ndcgs.append(hits @ gains / ideal)
        recall = intervals.mean(torch.cat(recalls).cpu().numpy())
        ndcg = intervals.mean(torch.cat(ndcgs).cpu().numpy())
        return intervals.entries({"recall": recall, "ndcg": ndcg})
