"""Which kernels a device runs, and how small arrays reach it."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def uses_triton(device: torch.device) -> bool:
    """On CUDA; and on the CPU when VIEWMILL_TRITON=1, for tests under Triton's interpreter."""
    return device.type == "cuda" or (device.type == "cpu" and os.environ.get("VIEWMILL_TRITON") == "1")


def to_device(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without making the host wait for the device, which a copy from pageable memory can."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def products(rows: Tensor, others: Tensor, bias: Tensor | None = None) -> Tensor:
    """rows @ others.T + bias. `others` should be the smaller matrix.

    On the CPU this is a 1×1 convolution, which goes to oneDNN. A plain product goes to MKL, at half the speed on AMD.
    """
    if rows.device.type != "cpu" or rows.dtype != torch.float32:
        return F.linear(rows, others, bias)
    return F.conv2d(rows[None, None].permute(0, 3, 1, 2), others[..., None, None], bias)[0, :, 0].T
