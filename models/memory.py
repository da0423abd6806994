"""The memory that a pass through a network takes, measured on two tiny batches and extended to any size."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..common.memory import spare_memory
from .backbone import Backbone
from .norms import restoring

TRIAL_BATCH = 2  # and one more; batch norm may refuse a single sample
PIXELS_PER_SCORING_BATCH = {"cpu": 2**18, "cuda": 2**23}  # on the CPU, few enough for activations to stay in cache
USUAL_LEAST_SCORING_BATCH = 8
SCORING_SHARE = 0.5  # of the spare memory; the rest is for the features and the views


class AllocationTrace(TorchDispatchMode):
    """Notes, after each operation, the bytes of the new tensors that are alive on one type of device."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type
        self._live = 0
        self.history = [0]

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        result = operation(*arguments, **named or {})
        old = self._storages((arguments, named))
        for key, storage in self._storages(result).items():
            if key not in old:
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes()).atexit = False
        self.history.append(self._live)
        return result

    def _storages(self, values: Any) -> dict[int, torch.UntypedStorage]:
        tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor) and each.layout == torch.strided)
        storages = [each.untyped_storage() for each in tensors if each.device.type == self._device_type]
        return {id(storage): storage for storage in storages}

    def _free(self, size: int) -> None:
        self._live -= size

    def mark(self) -> int:
        """Note what is alive now, and give the place of that note."""
        self.history.append(self._live)
        return len(self.history) - 1


@dataclass(frozen=True)
class PassMemory:
    """After each operation, the live bytes are a constant plus so many for each sample."""

    constant: NDArray[np.float64]
    per_sample: NDArray[np.float64]
    end_of_forward: int
    output_shapes: list[torch.Size]  # of one sample

    def peak(self, samples: int) -> int:
        return int((self.constant + samples * self.per_sample).max())

    def kept(self, samples: int) -> int:
        """What the forward pass leaves for the backward pass."""
        return int(self.constant[self.end_of_forward] + samples * self.per_sample[self.end_of_forward])


def autocasting(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    half = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(device.type, dtype if half else None, enabled=half)


def measure_pass(network: nn.Module, run: Callable[[int], Sequence[Tensor]], device: torch.device) -> PassMemory:
    """`run` passes that many samples through the network. Outputs that need a gradient are then passed back.

    The network's buffers and gradients, and the random generators, are left as they were.
    """
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]

    def trace(samples: int) -> tuple[NDArray[np.float64], int, list[torch.Size]]:
        with AllocationTrace(device.type) as allocations:
            outputs = run(samples)
            end_of_forward = allocations.mark()
            if learning := [output.sum() for output in outputs if output.requires_grad]:
                torch.autograd.grad(learning, parameters, allow_unused=True)
        return np.array(allocations.history, np.float64), end_of_forward, [output.shape[1:] for output in outputs]

    searching = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False  # it would time every kernel for sizes that never come again
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), restoring(list(network.buffers())):
            smaller, _, _ = trace(TRIAL_BATCH)
            larger, end_of_forward, shapes = trace(TRIAL_BATCH + 1)
    finally:
        torch.backends.cudnn.benchmark = searching
    # A network that runs other operations on other batches is taken to grow in proportion, which errs on the safe side.
    per_sample = larger - smaller if len(larger) == len(smaller) else larger / (TRIAL_BATCH + 1)
    return PassMemory(larger - (TRIAL_BATCH + 1) * per_sample, per_sample, end_of_forward, shapes)


def blank_views(samples: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    channels, *sides = shape
    return torch.zeros(samples, *sides, channels, dtype=dtype, device=device).movedim(-1, 1)


def scoring_batch_size(
    backbone: Backbone, channels: int, size: int, device: torch.device, spare: int | None = None
) -> int:
    """The fastest batch for passes without gradients, or as much of it as fits in the `spare` bytes."""
    dtype = next(backbone.parameters()).dtype

    @torch.no_grad()
    def run(samples: int) -> list[Tensor]:
        return [backbone.pooled(blank_views(samples, (channels, size, size), dtype, device))]

    memory = measure_pass(backbone, run, device)
    room = SCORING_SHARE * (spare_memory(device) if spare is None else spare)
    batch_size = max(PIXELS_PER_SCORING_BATCH[device.type] // size**2, USUAL_LEAST_SCORING_BATCH)
    while batch_size > 1 and memory.peak(batch_size) > room:
        batch_size //= 2
    return batch_size
