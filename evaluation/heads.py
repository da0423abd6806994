"""The linear head of a classifier that is kept: logistic regression on features of unit length.

All features share one scale. Standardising each, as the linear probe does, magnifies those that a few images happen
to lack, and costs several points when labels are few.
"""

import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ..pipelines.randomness import sample_ids
from .features import Labelled
from .supervised import zero_linear

PENALTIES = (100.0, 20.0, 4.0, 0.8)  # of L2: the inverse of scikit-learn's C
FOLDS = 5
ENOUGH_SCORED = 400  # images, after which no more folds are fitted
MOST_FOR_CHOICE = 10_000
ITERATIONS = 200
NEVER = -1e4  # the logit of a class that has no image


def fit_head(train: Labelled, classes: int, penalty: float) -> nn.Linear:
    """It takes features of unit length."""
    # Imported here, which saves `predict` a second.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    features = F.normalize(train.features).cpu()
    mean = features.mean(0)
    scale = features.var(0, correction=0).mean().sqrt().clamp_min(1e-6)
    model = LogisticRegression(alpha=penalty, max_iter=ITERATIONS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # by then, its predictions hardly change
        warnings.filterwarnings("ignore", "The number of unique classes")
        model.fit(features.sub_(mean).div_(scale).numpy(), train.labels.cpu().numpy())

    weight = torch.from_numpy(model.coef_).float() / scale
    bias = torch.from_numpy(model.intercept_).float() - weight @ mean
    present = torch.from_numpy(model.classes_)
    fitted = present[-len(weight) :]  # of two classes, only the second has weights
    head = zero_linear(len(mean), classes, mean.device).requires_grad_(False)
    head.bias.fill_(NEVER)
    head.bias[present] = 0
    head.bias[fitted] = bias
    head.weight[fitted] = weight
    return head.to(train.features.device)


def best_penalty(train: Labelled, classes: int) -> float:
    """By cross-validated loss, which is far less noisy than accuracy, and which keeps the confidences honest."""
    train = train.rows(torch.tensor(sample_ids(len(train.labels), MOST_FOR_CHOICE)))
    labels = train.labels.cpu().numpy()
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    folds = torch.from_numpy(np.argsort(by_class) % FOLDS)
    losses = dict.fromkeys(PENALTIES, 0.0)
    scored = 0
    for fold in range(FOLDS):
        fitted = train.rows(folds != fold)
        held_out = of_known_classes(train.rows(folds == fold), fitted)
        if scored >= ENOUGH_SCORED or not len(held_out.labels) or len(fitted.labels.unique()) < 2:
            continue
        for penalty in PENALTIES:
            logits = fit_head(fitted, classes, penalty)(F.normalize(held_out.features))
            losses[penalty] += float(F.cross_entropy(logits, held_out.labels, reduction="sum"))
        scored += len(held_out.labels)
    return min(losses, key=losses.__getitem__)


def of_known_classes(data: Labelled, train: Labelled) -> Labelled:
    return data.rows(torch.isin(data.labels, train.labels))
