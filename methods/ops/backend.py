"""Which implementation of the fused operations a tensor gets."""

from importlib import import_module
from types import ModuleType

from torch import Tensor

from ...common.devices import uses_triton


def backend_for(values: Tensor) -> ModuleType:
    return import_module(".kernels" if uses_triton(values.device) else ".tiled", __package__)
