"""Losses need float32 or wider, and Accelerate autocasts the whole forward pass."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def widened(value: Any) -> Any:
    narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if narrow else value


def full_precision[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run with autocast off, and with half-precision arguments raised to float32."""

    @wraps(function)
    def wrapper(*arguments: Any, **named: Any) -> Result:
        with ExitStack() as stack:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            return function(*map(widened, arguments), **{name: widened(value) for name, value in named.items()})

    return wrapper


def unit(vectors: Tensor) -> Tensor:
    return F.normalize(widened(vectors), dim=-1)
