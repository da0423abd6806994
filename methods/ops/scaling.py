"""Multiplying each of many tensors by a factor of its own, in a few launches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...common.devices import to_device

BLOCK = 256  # values; each tensor starts on a new block


class TensorScaler:
    """A multi-tensor product with 0-d factors makes a launch for each tensor on CUDA. With full-size ones it is fused.

    So the factors are spread over one buffer, which has a view laid out like each tensor.
    """

    def __init__(self) -> None:
        self._layout: list[tuple[torch.Size, tuple[int, ...]]] = []
        self._owners = torch.empty(0)
        self._blocks = torch.empty(0)
        self._views: list[Tensor] = []

    def scale_(self, tensors: Sequence[Tensor], factors: Tensor) -> None:
        """The tensors must be dense, and of one type. `factors` has an entry for each."""
        if (layout := [(tensor.shape, tensor.stride()) for tensor in tensors]) != self._layout:
            self._layout = layout
            self._allocate(tensors)
        self._blocks.copy_(factors.index_select(0, self._owners)[:, None])
        torch._foreach_mul_(list(tensors), self._views)

    def _allocate(self, tensors: Sequence[Tensor]) -> None:
        counts = torch.tensor([-(-tensor.numel() // BLOCK) for tensor in tensors])
        starts = BLOCK * (counts.cumsum(0) - counts)
        self._owners = to_device(torch.repeat_interleave(counts), tensors[0].device)
        self._blocks = tensors[0].new_empty(len(self._owners), BLOCK)
        places = zip(self._layout, starts.tolist(), strict=True)
        self._views = [self._blocks.as_strided(shape, strides, start) for (shape, strides), start in places]
