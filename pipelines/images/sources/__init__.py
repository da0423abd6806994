"""Where images come from."""

from .base import Source, Subset
from .dataset import Dataset, open_dataset, open_whole
from .labels import UNLABELLED
from .opening import open_source
from .reading import Reading

__all__ = ["UNLABELLED", "Dataset", "Reading", "Source", "Subset", "open_dataset", "open_source", "open_whole"]
