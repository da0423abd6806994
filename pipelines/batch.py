"""What a method receives each step."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """This rank's part of a step: a contiguous slice of the global batch."""

    ids: Tensor  # (images,), positions in the data set
    stacks: tuple[Tensor, ...]  # one per resolution: (views × images, channels, size, size), view by view
    seed: int = 0  # differs between steps and is equal on all ranks

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def views(self) -> list[Tensor]:
        """Each view on its own, in the recipe's order."""
        return [view for stack in self.stacks for view in stack.split(len(self))]

    def shared_generator(self) -> torch.Generator:
        """A host generator that gives every rank the same numbers."""
        return torch.Generator().manual_seed(self.seed)
