"""viewmill's public Python API."""

from .common.errors import UserError
from .engine.interface import Embedded, embed, load_backbone, train, transform
from .engine.own_augment import Augment
from .engine.own_loader import ImageBatch, Loader
from .methods import Method, MethodConfig, Output, ops
from .pipelines.images.views import View

__all__ = [
    "Augment",
    "Embedded",
    "ImageBatch",
    "Loader",
    "Method",
    "MethodConfig",
    "Output",
    "UserError",
    "View",
    "embed",
    "load_backbone",
    "ops",
    "train",
    "transform",
]
