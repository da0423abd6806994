"""Where images come from."""

from .base import Source, Subset
from .dataset import Dataset, open_dataset, open_whole
from .labels import UNLABELLED
from .opening import open_source

__all__ = ["UNLABELLED", "Dataset", "Source", "Subset", "open_dataset", "open_source", "open_whole"]
