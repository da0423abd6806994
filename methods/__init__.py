"""One file per method."""

from importlib import import_module

from ..errors import UserError
from .base import Method, MethodConfig, Output, Setup

__all__ = ["METHODS", "Method", "MethodConfig", "Output", "Setup", "find_method"]

# A recipe's method.name → the class, in the module of that name.
METHODS = {
    "simclr": "SimCLR",
    "moco": "MoCo",
    "end_to_end": "EndToEnd",
    "memory_bank": "MemoryBank",
    "byol": "BYOL",
    "swav": "SwAV",
}


def find_method(name: str) -> type[Method]:
    if name not in METHODS:
        raise UserError(f"Unknown method {name!r}. Choose from: {', '.join(METHODS)}.")
    return getattr(import_module(f".{name}", __name__), METHODS[name])
