"""RankMe and LiDAR: how many directions a set of features uses. Neither needs labels."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..common.errors import UserError

RANKME_EPSILON = 1e-7
LIDAR_EPSILON = 1e-8
WITHIN_FLOOR = 1e-4  # added to the variance within images, in every direction
LEAST_SEPARATION = 1e-5  # below this, images differ by rounding alone


def rankme(features: Tensor | ArrayLike) -> float:
    """The effective rank of (images, width) features: the exponential entropy of their singular values.

    It lies between 1 and the smaller of those two sizes.
    """
    rows = _checked(features, "(images, width)", least=(1, 1))
    return _effective_count(_squared_singular_values(rows).sqrt(), RANKME_EPSILON)


def lidar(features: Tensor | ArrayLike) -> float:
    """From (images, views, width) features, the effective number of directions that tell images apart.

    A direction counts by how much images differ along it, relative to how much the views of one image do.
    """
    views = _checked(features, "(images, views, width), with two or more images and views", least=(2, 2, 1))
    images, count, _ = views.shape
    means = views.mean(1)
    within = (views - means[:, None]).flatten(0, 1)
    variances, directions = torch.linalg.eigh(within.T @ within / (images * (count - 1)))
    whitening = directions / (variances.clamp_min(0) + WITHIN_FLOOR).sqrt()
    separations = _squared_singular_values((means - means.mean(0)) @ whitening) / (images - 1)
    return _effective_count(separations, LIDAR_EPSILON) if separations.sum() > LEAST_SEPARATION else 1.0


def _checked(features: Tensor | ArrayLike, shape: str, least: tuple[int, ...]) -> Tensor:
    values = torch.as_tensor(features, dtype=torch.float64).detach()
    if values.ndim != len(least) or any(size < fewest for size, fewest in zip(values.shape, least, strict=True)):
        raise UserError(f"The features must have the shape {shape}, but theirs is {tuple(values.shape)}.")
    if not values.isfinite().all():
        raise UserError("The features are not all finite.")
    return values


def _squared_singular_values(rows: Tensor) -> Tensor:
    gram = rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows
    return torch.linalg.eigvalsh(gram).clamp_min(0)


def _effective_count(weights: Tensor, epsilon: float) -> float:
    shares = weights / weights.sum().clamp_min(torch.finfo(weights.dtype).tiny) + epsilon
    return float(torch.special.entr(shares).sum().exp())
