"""Recall and NDCG of a recommender's top-k lists."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..common.errors import UserError
from ..common.ragged import EMPTY
from ..models.encoders.recommender import Recommender
from ..pipelines.interactions.files import read_pairs
from ..pipelines.tables import numbered, sorted_names


class HeldOutPairs:
    """Pairs to be found again. Those whose item was never trained on count, though they cannot be."""

    def __init__(self, recommender: Recommender, path: Path, columns: Sequence[str] = ()) -> None:
        self._recommender = recommender
        users, items = zip(*dict.fromkeys(zip(*read_pairs(path, columns), strict=True)), strict=True)
        names = sorted_names(users)
        self._users = torch.from_numpy(numbered(names, recommender.users))
        owners, numbers = (torch.from_numpy(numbered(*each)) for each in ((users, names), (items, recommender.items)))
        if (self._users == EMPTY).all() or (numbers == EMPTY).all():
            raise UserError(
                f"None of the users, or none of the items, in {path} were trained on. Are its columns swapped?"
            )
        self._wanted = owners.bincount()
        self._keys = (owners * len(recommender.items) + numbers)[numbers != EMPTY].sort().values

    def score(self, device: torch.device, count: int = 20, popularity: bool = False) -> dict[str, float]:
        """Recall and NDCG at `count`, from 0 to 1, averaged over the users. Training items are never ranked."""
        recommender = self._recommender
        recommender.backbone.to(device)
        users, wanted, keys = (each.to(device) for each in (self._users, self._wanted, self._keys))
        gains = 1 / torch.arange(2, min(count, len(recommender.items)) + 2, device=device).double().log2()
        scorer, totals = recommender.by_popularity if popularity else recommender.by_model(), gains.new_zeros(2)
        for places, items, scores in recommender.best_items(users, count, scorer):
            ranked = places[:, None] * len(recommender.items) + items
            hits = (
                (keys[torch.searchsorted(keys, ranked).clamp_max(len(keys) - 1)] == ranked) & scores.isfinite()
            ).double()
            ideal = gains.cumsum(0)[wanted[places].clamp_max(len(gains)) - 1]
            totals += torch.stack([(hits.sum(1) / wanted[places]).sum(), (hits @ gains / ideal).sum()])
        return dict(zip(("recall", "ndcg"), (totals / len(users)).tolist(), strict=True))
