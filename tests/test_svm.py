"""The SVM of `eval folds`, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from viewmill.evaluation import svm
from viewmill.evaluation.folds import SEARCHED_PENALTIES


def problem(seed, samples, classes):
    """Classes overlap and differ in size, and a tenth of the samples are repeats, some with another label."""
    generator = np.random.default_rng(seed)
    labels = generator.choice(classes, samples, p=generator.dirichlet([5] * classes))
    features = generator.normal(size=(samples, 5)) + generator.normal(size=(classes, 5))[labels]
    features[: samples // 10] = features[samples // 10 : 2 * (samples // 10)]
    return rbf_kernel(features, gamma=0.2), labels, np.arange(samples * 2 // 3), np.arange(samples * 2 // 3, samples)


def reference(kernel, labels, fitted, penalty):
    return SVC(C=penalty, kernel="precomputed", tol=1e-6).fit(kernel[np.ix_(fitted, fitted)], labels[fitted])


@pytest.mark.parametrize("seed", range(4))
def test_decision_values_equal_scikit_learns(seed, monkeypatch):
    monkeypatch.setattr(svm, "ROUND_SAMPLES", 20)
    kernel, labels, fitted, scored = problem(seed, 300, 2)
    signs = 2.0 * labels - 1
    signs[scored] = 0
    path = svm.decision_path(kernel.astype(np.float32), signs, SEARCHED_PENALTIES)
    for penalty, decisions in zip(SEARCHED_PENALTIES, path, strict=True):
        expected = reference(kernel, labels, fitted, penalty).decision_function(kernel[:, fitted])
        assert decisions == pytest.approx(expected, abs=0.05, rel=0.02)


@pytest.mark.parametrize("penalty", [0.1, 10, 1e5])
def test_several_classes_vote_as_in_scikit_learn(penalty):
    kernel, labels, fitted, scored = problem(0, 450, 5)
    labels[fitted[labels[fitted] == 1]] = 0  # a class that only the scored samples have
    (predicted,) = svm.svm_predictions(kernel.astype(np.float32), labels, fitted, scored, [penalty])
    expected = reference(kernel, labels, fitted, penalty).predict(kernel[np.ix_(scored, fitted)])
    assert (predicted != expected).sum() <= 3
