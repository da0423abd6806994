"""The 10-fold evaluations of the graph papers: an SVM for graphs, and logistic regression for nodes."""

import warnings
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

from ..common.errors import UserError
from ..common.workers import Workers
from ..models.encoders.graphs import GraphEncoder
from ..pipelines.graphs.files import GraphFile
from ..pipelines.randomness import sample_ids

FOLDS, INNER_FOLDS = 10, 5
SEARCHED_PENALTIES = tuple(10.0**power for power in range(-3, 4))
GCC_GRAPH_PENALTY, GCC_NODE_PENALTY = 1e5, 1e3
MOST_SCORED = 10_000  # an SVM's kernel is held whole
Array = NDArray[Any]


def _svm(
    features: Array, distances: Array, labels: Array, penalties: tuple[float, ...], split: tuple[Array, Array]
) -> float:
    """An RBF kernel of scikit-learn's usual width, from distances that all folds share."""
    train, test = split
    kernel = np.exp(-distances[:, train] / (features.shape[1] * features[train].var() or 1))
    known = kernel[train]

    def accuracy(penalty: float, fitted: Array, fitted_labels: Array, scored: Array, scored_labels: Array) -> float:
        return SVC(C=penalty, kernel="precomputed").fit(fitted, fitted_labels).score(scored, scored_labels)

    totals = np.zeros(len(penalties))
    for inner, held in StratifiedKFold(INNER_FOLDS).split(train, labels[train]) if len(penalties) > 1 else ():
        data = known[np.ix_(inner, inner)], labels[train[inner]], known[np.ix_(held, inner)], labels[train[held]]
        totals += [accuracy(penalty, *data) for penalty in penalties]
    return accuracy(penalties[totals.argmax()], known, labels[train], kernel[test], labels[test])


def _logistic(features: Array, labels: Array, split: tuple[Array, Array]) -> float:
    model = OneVsRestClassifier(LogisticRegression(C=GCC_NODE_PENALTY, solver="newton-cholesky"))
    return model.fit(features[split[0]], labels[split[0]]).score(features[split[1]], labels[split[1]])


def cross_validate(
    features: Array, labels: Array, penalties: tuple[float, ...] | None, seed: int = 0
) -> dict[str, float]:
    """The mean accuracy over the folds and its deviation, in percent. Without `penalties`, by logistic regression."""
    features = features.astype(np.float64)
    if penalties:
        score = partial(_svm, features, euclidean_distances(features, squared=True), labels, penalties)
    else:
        score = partial(_logistic, features, labels)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of classes too rare to be in every fold
        splits = StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(features, labels)
        scores = 100 * np.array(list(Workers().map(score, splits)))
    return {"accuracy": float(scores.mean()), "deviation": float(scores.std())}


def labelled_ids(file: GraphFile) -> list[int]:
    """Those that can be scored; none, unless two classes can be in every fold."""
    ids = [number for number, name in enumerate(file.names) if name in file.labels]
    sizes = Counter(file.labels[file.names[number]] for number in ids)
    return ids if sum(size >= FOLDS for size in sizes.values()) > 1 else []


def score_folds(
    encoder: GraphEncoder, file: GraphFile, device: torch.device, seed: int = 0, most: int = MOST_SCORED
) -> dict[str, Any]:
    if not (ids := labelled_ids(file)):
        what = "nodes" if file.is_one_graph else "graphs"
        raise UserError(
            f"Scoring needs {FOLDS} labelled {what} in each of two classes, which {file.path} lacks. See --labels."
        )
    ids = [ids[place] for place in sample_ids(len(ids), most)]
    features = encoder.encode(file, torch.tensor(ids), device).cpu().numpy()
    labels = np.unique([file.labels[file.names[number]] for number in ids], return_inverse=True)[1]
    penalties = None if file.is_one_graph else (GCC_GRAPH_PENALTY,) if encoder.walks else SEARCHED_PENALTIES
    return cross_validate(features, labels, penalties, seed) | {"scored": len(ids)}
