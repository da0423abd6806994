"""k-means on the device, in memory that grows only with the points and the centres."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...common.devices import products
from .precision import full_precision, unit
from .tiled import row_tiles

NUDGE = 1 / 1024


class Clusters(NamedTuple):
    centres: Tensor
    labels: Tensor
    inertia: Tensor  # the sum of squared distances to the centres


def _assign(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's nearest centre c, and x·c − ‖c‖²/2 for it."""
    labels = points.new_empty(len(points), dtype=torch.long)
    best = points.new_empty(len(points))
    halves = centres.square().sum(1) / -2
    for rows in row_tiles(points, len(centres)):
        torch.max(products(points[rows], centres, halves), 1, out=(best[rows], labels[rows]))
    return labels, best


def _reseed(centres: Tensor, sizes: Tensor, generator: torch.Generator | None) -> None:
    """Each empty cluster splits a donor, drawn in proportion to the points it can spare."""
    sizes = sizes.to("cpu", torch.float32, copy=True)
    nudges = NUDGE * (1 - 2 * (torch.arange(centres.shape[1], device=centres.device) % 2))
    for empty in (sizes == 0).nonzero()[:, 0].tolist():
        donor = int(torch.multinomial((sizes - 1).clamp_min(1e-9), 1, generator=generator))
        centres[empty] = centres[donor] * (1 + nudges)
        centres[donor] *= 1 - nudges
        sizes[empty] = sizes[donor] = sizes[donor] / 2


@torch.no_grad()
@full_precision
def kmeans(
    points: Tensor, count: int, iterations: int = 20, generator: torch.Generator | None = None, spherical: bool = False
) -> Clusters:
    """Lloyd's algorithm from `count` random points, on one rank's data. `generator` is a host generator.

    With `spherical`, centres have unit length, and an empty cluster keeps its centre instead of being reseeded.
    """
    if count > len(points):
        raise ValueError(f"{len(points)} points cannot fill {count} clusters.")
    centres = points[torch.randperm(len(points), generator=generator)[:count].to(points.device)]
    centres = unit(centres) if spherical else centres
    earlier = None
    for _ in range(iterations):
        labels, _ = _assign(points, centres)
        if earlier is not None and torch.equal(labels, earlier):
            break
        sums = torch.zeros_like(centres).index_add_(0, labels, points)
        sizes = labels.bincount(minlength=count)
        centres = torch.where(sizes[:, None] > 0, unit(sums) if spherical else sums / sizes[:, None], centres)
        earlier = labels
        if not spherical and not sizes.all():
            _reseed(centres, sizes, generator)
            earlier = None
    labels, best = _assign(points, centres)
    return Clusters(
        centres, labels, (torch.linalg.vector_norm(points, dim=1).square() - 2 * best).sum(dtype=torch.float64)
    )


@torch.no_grad()
@full_precision
def whiten(points: Tensor, width: int) -> Tensor:
    """Unit vectors along the `width` leading principal components, each scaled to equal variance."""
    mean = points.mean(0)
    scatter = points.new_zeros(len(mean), len(mean))
    for rows in row_tiles(points):
        centred = points[rows] - mean
        scatter.addmm_(centred.T, centred)
    variances, directions = torch.linalg.eigh((scatter / len(points)).double())
    floor = 1e-6 * variances[-1] + 1e-30  # directions without variance hold only noise
    projection = (directions[:, -width:] / variances[-width:].clamp_min(floor).sqrt()).to(points.dtype)
    whitened = points.new_empty(len(points), projection.shape[1])
    for rows in row_tiles(points):
        whitened[rows] = unit((points[rows] - mean) @ projection)
    return whitened
