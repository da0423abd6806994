"""viewmill's public Python API."""

from .common.errors import UserError
from .engine.interface import Embedded, embed, load_backbone, train
from .methods import Method, MethodConfig, Output, ops

__all__ = ["Embedded", "Method", "MethodConfig", "Output", "UserError", "embed", "load_backbone", "ops", "train"]
