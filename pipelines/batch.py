"""What a method receives each step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, Self

import torch
from torch import Tensor
from typing_extensions import TypeVar

Stack = TypeVar("Stack", bound=Any, default=Tensor)


class Samples(ABC):
    """Samples of different sizes, which a method can cut up as it would a tensor."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def part(self, start: int, stop: int) -> Self: ...

    def split(self, size: int) -> list[Self]:
        starts = range(0, len(self), size)
        return [self] if len(starts) == 1 else [self.part(start, min(start + size, len(self))) for start in starts]

    def chunk(self, count: int) -> list[Self]:
        return self.split(-(-len(self) // count))


@dataclass(frozen=True)
class Batch(Generic[Stack]):
    """This rank's part of a step: a contiguous slice of the global batch."""

    ids: Tensor  # (samples,), positions in the data set
    # Views that can share a pass, one after another. For images: (views × images, channels, height, width).
    stacks: tuple[Stack, ...]
    seed: int = 0  # differs between steps and is equal on all ranks
    # For images, on the host: where each view was cut, then flipped, then turned, before any Kornia steps.
    boxes: Tensor | None = None  # (views, images, 4): left, top, width and height, as shares of the upright picture
    flips: Tensor | None = None  # (views, images), boolean: from left to right
    vertical_flips: Tensor | None = None  # (views, images), boolean
    turns: Tensor | None = None  # (views, images): quarter turns anticlockwise, as `torch.rot90` counts them

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def views(self) -> list[Stack]:
        """Each view on its own, in the recipe's order."""
        return [view for stack in self.stacks for view in stack.split(len(self))]

    def shared_generator(self) -> torch.Generator:
        """A host generator that gives every rank the same numbers."""
        return torch.Generator().manual_seed(self.seed)
