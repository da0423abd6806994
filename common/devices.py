"""Which kernels a device runs, and how small arrays reach it."""

import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from .progress import say

TRITON_CAPABILITY = (8, 0)  # the oldest cards that Triton supports
_triton_allowed = True


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def with_index(device: torch.device) -> torch.device:
    """In another thread, a bare "cuda" would mean GPU 0."""
    is_bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_bare else device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    from llvmlite.binding import get_host_cpu_features

    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can forbid it
    return uses_avx512 and bool(get_host_cpu_features().get("avx512bf16"))


def allow_triton(allowed: bool) -> None:
    """A run's `triton` setting. It holds for the whole process, until the next run sets it."""
    global _triton_allowed
    _triton_allowed = allowed


def uses_triton(device: torch.device) -> bool:
    """On a CUDA device that can run it, unless it is turned off.

    VIEWMILL_TRITON=0 turns it off for any command. VIEWMILL_TRITON=1 runs it on the CPU, for tests in its interpreter.
    """
    switch = os.environ.get("VIEWMILL_TRITON")
    allowed = _triton_allowed and switch != "0"
    if device.type != "cuda":
        return allowed and device.type == "cpu" and switch == "1"
    if allowed and _triton_runs(torch.cuda.get_device_capability(device)):
        return True
    _keep_triton_out_of_torch()
    return False


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile has what it needs: Triton on CUDA, and a C++ compiler on the CPU."""
    if device.type == "cuda":
        return uses_triton(device)
    return _has_compiler("CXX", "g++") and _has_python_headers()


@cache
def _keep_triton_out_of_torch() -> None:
    """Recent versions of torch run a few of their own operations in Triton, even without compilation."""
    overrides = getattr(torch.backends, "python_native", None)
    if overrides and "triton" in overrides.available_dsls:
        overrides.triton.disable()


def _has_compiler(variable: str, *usual: str) -> bool:
    names = [os.environ[variable]] if variable in os.environ else usual
    return any(shutil.which(name) for name in names)


def _has_python_headers() -> bool:
    return Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()


def _triton_obstacle(capability: tuple[int, int]) -> str | None:
    if capability < TRITON_CAPABILITY:
        return "this GPU has compute capability {}.{}, and Triton needs {}.{}".format(*capability, *TRITON_CAPABILITY)
    if not _has_compiler("CC", "gcc", "clang"):
        return "Triton needs a C compiler (on Debian or Ubuntu: apt install gcc)"
    if not _has_python_headers():
        return "Triton needs Python's headers (on Debian or Ubuntu: apt install python3-dev)"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's own C module
    except Exception as error:  # a missing package, library or C header: each has its own type
        return f"Triton does not start ({error!r})"
    return None


@cache
def _triton_runs(capability: tuple[int, int]) -> bool:
    obstacle = _triton_obstacle(capability)
    if obstacle and os.environ.get("LOCAL_RANK", "0") == "0":
        say(f"Running on plain torch operations, which are slower: {obstacle}.")
    return obstacle is None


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
    image = rows[None, None].permute(0, 3, 1, 2)
    # The dilation changes no value. Without it, torch sends the convolution to MKL too if it has only one thread.
    return F.conv2d(image, others[..., None, None], bias, dilation=(2, 1))[0, :, 0].T
