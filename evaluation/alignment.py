"""Lining up pairs of small grey pictures, of which either may be a crop of the other.

Lucas and Kanade's method fits a scale and a shift to each axis, first on blurred pictures and then on sharper ones.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

BLUR = 0.7  # the Gaussian's σ, in samples
DAMPING = 0.01
LARGEST_SCALE = 1.6
LARGEST_SHIFT = 0.5
ROUNDING_VARIANCE = 0.01  # pictures are in levels


@dataclass(frozen=True)
class Alignment:
    """For each pair: the first picture's point (x, y) is the second's `scale * (x, y) + shift`. Both span -1 to 1."""

    scale: Tensor
    shift: Tensor

    @classmethod
    def identity(cls, pairs: int) -> "Alignment":
        return cls(torch.ones(pairs, 2), torch.zeros(pairs, 2))

    def rows(self, chosen: Tensor | slice) -> "Alignment":
        return Alignment(self.scale[chosen], self.shift[chosen])

    def overlap(self) -> Tensor:
        """For each pair, the least share of a side of either picture that both show."""
        start = ((-1 - self.shift) / self.scale).clamp(-1, 1)
        stop = ((1 - self.shift) / self.scale).clamp(-1, 1)
        return ((stop - start) / 2 * self.scale.clamp(max=1)).amin(1)


def centres(side: int) -> Tensor:
    """Of a row of pixels that spans -1 to 1."""
    return (2 * torch.arange(side) + 1) / side - 1


def blurred(pictures: Tensor, side: int) -> Tensor:
    """Square pictures, shrunk with enough blur to be interpolated."""
    distances = (centres(side)[:, None] - centres(pictures.shape[-1])) * side / 2
    weights = (-0.5 * (distances / BLUR) ** 2).softmax(1)
    return weights @ pictures @ weights.T


def warped(pictures: Tensor, alignment: Alignment, side: int) -> tuple[Tensor, Tensor]:
    """Second pictures in the frame of the first, and a weight for each pixel, which fades where either ends."""
    own = centres(side)
    points = alignment.scale[..., None] * own + alignment.shift[..., None]
    grid = torch.stack(torch.broadcast_tensors(points[:, 0, None, :], points[:, 1, :, None]), -1)
    values = F.grid_sample(pictures[:, None], grid, padding_mode="border", align_corners=False)
    pixels_from_edge = (1 - torch.maximum(points.abs(), own.abs())) * side / 2
    inside = (pixels_from_edge - 0.25).clamp(0, 1)
    return values[:, 0], inside[:, 0, None, :] * inside[:, 1, :, None]


def refine(first: Tensor, second: Tensor, alignment: Alignment, side: int, steps: int) -> tuple[Alignment, Tensor]:
    """A better alignment, from the pictures at `side` pixels, and their agreement under it."""
    first = blurred(first, side)
    second = blurred(second, side)
    for _ in range(steps):
        alignment = _gauss_newton_step(first, second, alignment)
    return alignment, agreement(first, *warped(second, alignment, side))


def _gauss_newton_step(first: Tensor, second: Tensor, alignment: Alignment) -> Alignment:
    side = first.shape[-1]
    moved, weights = warped(second, alignment, side)
    # The mean of both pictures' gradients converges from further away than either one's.
    down, across = torch.gradient((first + moved) / 2, spacing=2 / side, dim=(1, 2))
    points = centres(side)
    jacobian = torch.stack([across * points, down * points[:, None], across, down], 1).flatten(2)
    weighted = jacobian * weights.flatten(1)[:, None]
    hessian = weighted @ jacobian.mT
    damping = DAMPING * hessian.diagonal(dim1=1, dim2=2).mean(1) + 1e-12
    hessian += damping[:, None, None] * torch.eye(4)
    step = torch.linalg.solve(hessian, (weighted * (first - moved).flatten(1)[:, None]).sum(2))
    scale = alignment.scale * (1 + step[:, :2])
    shift = alignment.shift + alignment.scale * step[:, 2:]
    return Alignment(scale.clamp(1 / LARGEST_SCALE, LARGEST_SCALE), shift.clamp(-LARGEST_SHIFT, LARGEST_SHIFT))


def variance(pictures: Tensor, weights: Tensor) -> Tensor:
    weights = F.normalize(weights.flatten(1), p=1)
    centred = pictures.flatten(1) - (pictures.flatten(1) * weights).sum(1, keepdim=True)
    return (centred.square() * weights).sum(1)


def agreement(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Like a correlation: 0 for unrelated pictures, and 1 for equal ones. Two blank pictures agree."""
    total = variance(first, weights) + variance(second, weights) + ROUNDING_VARIANCE
    return 1 - variance(first - second, weights) / total
