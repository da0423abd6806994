"""viewmill's public Python API."""

from .common.errors import UserError
from .engine.curating import Curated
from .engine.interface import Embedded, curate, embed, label_free_scores, load_backbone, train, transform
from .engine.own_augment import Augment
from .engine.own_loader import ImageBatch, Loader
from .evaluation.label_free import LabelFreeScores
from .evaluation.spectra import lidar, rankme
from .methods import Method, MethodConfig, Output, ops
from .pipelines.images.views import View

__all__ = [
    "Augment",
    "Curated",
    "Embedded",
    "ImageBatch",
    "LabelFreeScores",
    "Loader",
    "Method",
    "MethodConfig",
    "Output",
    "UserError",
    "View",
    "curate",
    "embed",
    "label_free_scores",
    "lidar",
    "load_backbone",
    "ops",
    "rankme",
    "train",
    "transform",
]
