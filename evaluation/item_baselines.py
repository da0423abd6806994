"""Simple recommenders that a trained one should beat: EASE, and item-kNN for catalogues too large for it."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..models.encoders.recommender import Scorer
from ..pipelines.interactions.files import Pairs

MOST_EASE_ITEMS = 6000  # EASE inverts a matrix of items by items, here of 290 MB
EASE_PENALTY = 4  # times the mean number of users of an item; on MovieLens, this is close to the published choices
NEIGHBOURS = 200
SHRINKAGE = 10  # damps the cosine of items that few users have
SIMILARITIES_AT_ONCE = 2**22


def item_baseline(pairs: Pairs) -> tuple[str, Scorer]:
    """The name and the scorer of the stronger baseline that fits in memory."""
    likes = sparse.csr_array((np.ones(len(pairs), np.float32), (pairs.users.codes, pairs.items.codes)))
    fits_ease = likes.shape[1] <= MOST_EASE_ITEMS
    weights = ease_weights(likes) if fits_ease else neighbour_weights(likes)

    def score(users: Tensor) -> Tensor:
        scores = likes[users.cpu().numpy()] @ weights
        return torch.from_numpy(scores if fits_ease else scores.toarray()).to(users.device)

    return "ease" if fits_ease else "item_knn", score


def ease_weights(likes: sparse.csr_array) -> np.ndarray:
    """Steck (2019): each item's column is predicted from the others by ridge regression."""
    gram = torch.from_numpy((likes.T @ likes).toarray()).double()
    gram.diagonal().add_(EASE_PENALTY * likes.nnz / likes.shape[1])
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    weights = (inverse / -inverse.diagonal()).fill_diagonal_(0)
    return weights.float().contiguous().numpy()


def neighbour_weights(likes: sparse.csr_array) -> sparse.csr_array:
    """For each item, the shrunk cosines of its nearest other items."""
    by_item = likes.T.tocsr()
    norms = np.sqrt(by_item.sum(axis=1))
    neighbours = []
    cosines = []
    for item, (others, shared_users) in enumerate(_shared_users(by_item, likes)):
        cosine = shared_users / (norms[item] * norms[others] + SHRINKAGE)
        cosine[others == item] = 0
        nearest = np.argpartition(-cosine, min(NEIGHBOURS, len(others)) - 1)[:NEIGHBOURS]
        neighbours.append(others[nearest])
        cosines.append(cosine[nearest])
    offsets = np.cumsum([0, *map(len, neighbours)])
    return sparse.csr_array((np.concatenate(cosines), np.concatenate(neighbours), offsets), shape=(len(norms),) * 2)


def _shared_users(by_item: sparse.csr_array, likes: sparse.csr_array) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each item, those that share users with it, and how many. Only a block of items is held at a time."""
    items = by_item.shape[0]
    most_entries = np.minimum(by_item @ likes.sum(axis=1), items).astype(np.int64)
    blocks = most_entries.cumsum() // SIMILARITIES_AT_ONCE
    for block in np.split(np.arange(items), np.flatnonzero(np.diff(blocks)) + 1):
        counts = by_item[block] @ likes
        ends = counts.indptr[1:-1]
        yield from zip(np.split(counts.indices, ends), np.split(counts.data, ends), strict=True)
