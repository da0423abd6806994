"""Which kernels a device runs, and how small arrays reach it."""

import os
from typing import Any

import torch
from numpy.typing import NDArray


def uses_triton(device: torch.device) -> bool:
    """On CUDA; and on the CPU when VIEWMILL_TRITON=1, for tests under Triton's interpreter."""
    return device.type == "cuda" or (device.type == "cpu" and os.environ.get("VIEWMILL_TRITON") == "1")


def to_device(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without making the host wait for the device, which a copy from pageable memory can."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
