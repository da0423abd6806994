"""The 10-fold evaluations of the graph papers: an SVM for graphs, and logistic regression for nodes."""

import warnings
from collections import Counter
from functools import cached_property, partial

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import scale

from ..common.collectives import rank
from ..common.progress import Progress
from ..common.workers import Workers
from ..models.encoders.graphs import GraphEncoder
from ..pipelines.graphs.files import GraphFile
from ..pipelines.randomness import sample_ids
from . import intervals
from .svm import svm_predictions

FOLDS = 10
INNER_FOLDS = 5
SEARCHED_PENALTIES = tuple(10.0**power for power in range(-3, 4))
BASELINE_PENALTIES = (1.0, 10.0, 100.0)
GCC_GRAPH_PENALTY = 1e5
GCC_NODE_PENALTY = 1e3
MOST_SCORED = 10_000  # an SVM's kernel is held whole
MOST_DEGREE = 64  # higher ones share the last bin of a graph's histogram
Array = np.ndarray
Split = tuple[Array, Array]


def _svm(features: Array, distances: Array, labels: Array, penalties: tuple[float, ...], split: Split) -> float:
    """An RBF kernel of scikit-learn's usual width, from distances that all folds share."""
    train, test = split
    sharpness = 1 / (features.shape[1] * features[train].var() or 1)
    kernel = np.empty(distances.shape, np.float32)
    for row, own_distances in zip(kernel, distances, strict=True):
        row[:] = np.exp(-sharpness * own_distances)

    def accuracies(fitted: Array, scored: Array, tried: tuple[float, ...]) -> Array:
        return (svm_predictions(kernel, labels, fitted, scored, tried) == labels[scored]).mean(1)

    totals = np.zeros(len(penalties))
    if len(penalties) > 1:
        for inner, rest in StratifiedKFold(INNER_FOLDS).split(train, labels[train]):
            totals += accuracies(train[inner], train[rest], penalties)
    return float(accuracies(train, test, penalties[: totals.argmax() + 1])[-1])


def _logistic(features: Array, labels: Array, split: Split) -> float:
    train, test = split
    model = OneVsRestClassifier(LogisticRegression(alpha=1 / GCC_NODE_PENALTY, solver="newton-cholesky"))
    return model.fit(features[train], labels[train]).score(features[test], labels[test])


def cross_validate(
    features: Array, labels: Array, penalties: tuple[float, ...] | None, seed: int = 0
) -> dict[str, float]:
    """The mean accuracy over the folds and its deviation, in percent. Without `penalties`, by logistic regression."""
    features = features.astype(np.float64)
    if penalties:
        score = partial(_svm, features, euclidean_distances(features, squared=True), labels, penalties)
    else:
        score = partial(_logistic, features, labels)
    scores = np.empty(FOLDS)
    # The warning is of classes too rare to be in every fold.
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),
        Progress("fold", FOLDS, shown=rank() == 0) as progress,
    ):
        splits = StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(features, labels)
        for fold, fold_score in enumerate(Workers().map(score, splits)):
            scores[fold] = fold_score
            progress.update(fold + 1)
    accuracy = intervals.share(float(scores.mean()) * len(labels), len(labels)).percent()
    return accuracy.named("accuracy") | {"deviation": 100 * float(scores.std()), "scored": len(labels)}


class Folds:
    """The labelled graphs of a file, or the labelled nodes of its only graph.

    A copy of an earlier graph is left out, since the two could fall on both sides of a fold.
    """

    def __init__(self, file: GraphFile, seed: int = 0, most: int = MOST_SCORED, keep_repeats: bool = False) -> None:
        self._file = file
        self._seed = seed % 2**32
        self._what = "nodes" if file.is_one_graph else "graphs"
        labelled = [number for number, name in enumerate(file.names) if name in file.labels]
        distinct = labelled if file.is_one_graph or keep_repeats else _first_copies(file, labelled)
        self._unlabelled = len(file.names) - len(labelled)
        self.repeats = len(labelled) - len(distinct)
        self._unsampled = max(len(distinct) - most, 0)
        self._ids = [distinct[place] for place in sample_ids(len(distinct), most)]
        self._labels = [file.labels[file.names[number]] for number in self._ids]

    def describe(self) -> str:
        left_out = {
            "have no label": self._unlabelled,
            "are copies of earlier ones": self.repeats,
            "are beyond the number that is sampled": self._unsampled,
        }
        reasons = "".join(f"; {count:,} more {reason}" for reason, count in left_out.items() if count)
        return f"{len(self._ids):,} {self._what} of {len(set(self._labels))} class(es) are scored{reasons}."

    @property
    def shortage(self) -> str | None:
        """Why there can be no score, unless two classes can be in every fold."""
        if sum(size >= FOLDS for size in Counter(self._labels).values()) > 1:
            return None
        advice = "`eval folds --keep-repeats` scores copies too" if self.repeats else "See --labels"
        need = f"Scoring needs {FOLDS} labelled {self._what} in each of two classes"
        return f"{need}, which {self._file.path} lacks. {advice}."

    def _validate(self, features: Array, graph_penalties: tuple[float, ...]) -> dict[str, float]:
        labels = np.unique(self._labels, return_inverse=True)[1]
        return cross_validate(features, labels, None if self._file.is_one_graph else graph_penalties, self._seed)

    def score(self, encoder: GraphEncoder, device: torch.device) -> dict[str, float]:
        features = encoder.encode(self._file, torch.tensor(self._ids), device).cpu().numpy()
        return self._validate(features, (GCC_GRAPH_PENALTY,) if encoder.walks else SEARCHED_PENALTIES)

    @cached_property
    def degree_baseline(self) -> dict[str, float]:
        """The score of a node's degree, or of the number of a graph's nodes that have each degree."""
        degrees = self._file.links.counts.numpy()
        if self._file.is_one_graph:
            features = scale(np.log1p(degrees[self._ids, None]))
        else:
            by_graph = np.split(degrees.clip(max=MOST_DEGREE), self._file.starts[1:-1].numpy())
            features = np.log1p([np.bincount(by_graph[number], minlength=MOST_DEGREE + 1) for number in self._ids])
        return self._validate(features, BASELINE_PENALTIES)


def _first_copies(file: GraphFile, ids: list[int]) -> list[int]:
    """Graphs are copies if they have the same label, and the same nodes and edges in the same order."""
    starts = file.starts.tolist()
    offsets = file.links.offsets.numpy()
    neighbours = file.links.values.numpy()
    firsts: dict[object, int] = {}
    for number in ids:
        start = starts[number]
        stop = starts[number + 1]
        degrees = np.diff(offsets[start : stop + 1])
        edges = neighbours[offsets[start] : offsets[stop]] - start
        node_labels = tuple((file.node_labels or [])[start:stop])
        firsts.setdefault((file.labels[file.names[number]], degrees.tobytes(), edges.tobytes(), node_labels), number)
    return list(firsts.values())
