"""One file per method. A recipe's `method.name` is the name of the file."""

from importlib import import_module
from importlib.util import find_spec

from ..common.errors import UserError
from .base import Method, MethodConfig, Output, Setup

__all__ = ["Method", "MethodConfig", "Output", "Setup", "find_method"]


def find_method(name: str) -> type[Method]:
    if name.isidentifier() and name != "base" and find_spec(module := f"{__name__}.{name}"):
        for found in vars(import_module(module)).values():
            if isinstance(found, type) and issubclass(found, Method) and found.__module__ == module:
                return found
    raise UserError(f"Unknown method {name!r}. `viewmill recipes` lists a recipe for each.")
