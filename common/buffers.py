"""Host memory that is recycled once nothing refers to it. Faulting in fresh pages costs more than our kernels do."""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

BLOCKS_KEPT = 12
ALIGNMENT = 64


class Buffers:
    def __init__(self, pinned: bool = False, largest_kept: float = math.inf) -> None:
        self._pinned = pinned
        self._largest_kept = largest_kept
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=BLOCKS_KEPT)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> torch.Tensor:
        """Uninitialised, and the caller's own for as long as the tensor or any view of it lives."""
        if self._pinned:  # torch recycles these itself, and waits for copies in flight
            return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), pin_memory=True)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        block = self._block(size + ALIGNMENT)
        start = -block.ctypes.data % ALIGNMENT
        array = block[start : start + size].view(dtype).reshape(shape)
        if size <= self._largest_kept:
            weakref.finalize(array, self._free.append, block).atexit = False
        return torch.from_numpy(array)

    def _block(self, size: int) -> NDArray[np.uint8]:
        """The latest block of this size, which is the likeliest to be in a cache. Pops and appends are thread-safe."""
        with suppress(IndexError):
            for _ in range(len(self._free)):
                block = self._free.pop()
                if len(block) == size:
                    return block
                self._free.appendleft(block)
        return np.empty(size, np.uint8)  # NumPy asks for huge pages, and torch does not
