"""Whether a loader gets a cache of decoded pictures, and how large it may grow."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ....common.errors import UserError
from ....common.memory import GIB, spare_memory
from ....common.workers import local_ranks
from .base import Loader, Loading
from .cache import index_bytes

# Of the host's spare memory, by default. On a CPU the model needs that memory too.
MEMORY_SHARE_BESIDE_GPU = 0.5
MEMORY_SHARE_ON_CPU = 0.25
USUAL_DISK_SHARE = 0.5  # of what is free
LARGEST_DISK_SHARE = 0.9
SMALLEST_USEFUL_SHARE = 0.25  # of the set; a smaller cache would only push the files themselves out of memory
HEADROOM = 1.5  # the set's size is an estimate, and a JPEG may be kept at several scales


class CacheBudget(NamedTuple):
    capacity: int  # bytes, for the whole machine
    folder: Path | None
    takes_memory: bool

    @property
    def memory_per_rank(self) -> int:
        return self.capacity // local_ranks() if self.takes_memory else 0

    def describe(self) -> str:
        return f"up to {self.capacity / 2**20:,.0f} MiB of decoded images are kept in {self.folder or 'host memory'}"


def _is_in_memory(folder: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda each: len(each.mountpoint)).fstype == "tmpfs"


def within_limit(settings: Loading, limit_in_gib: float) -> Loading:
    """For a run on the CPU that may fill only this much: the default cache takes its share of that."""
    is_default = settings.cache_gib is None and settings.cache_folder is None and settings.resident is not False
    if not is_default or limit_in_gib * GIB >= spare_memory(torch.device("cpu")):
        return settings
    return settings.model_copy(update={"cache_gib": MEMORY_SHARE_ON_CPU * limit_in_gib * local_ranks()})


def choose_budget(loader: Loader) -> CacheBudget | None:
    settings = loader.settings
    is_asked_for = bool(settings.cache_gib or settings.cache_folder)
    if settings.cache_gib == 0 or (settings.resident is False and not is_asked_for):
        return None
    folder = settings.cache_folder.expanduser().resolve() if settings.cache_folder else None
    if folder and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"loading.cache_folder must be a folder that can be written to: {settings.cache_folder}")
    takes_memory = folder is None or _is_in_memory(folder)

    limits = [HEADROOM * loader.footprint.total + index_bytes(len(loader.reader.source))]
    if settings.cache_gib:
        limits.append(settings.cache_gib * GIB)
    if takes_memory:
        usual_share = MEMORY_SHARE_ON_CPU if loader.device.type == "cpu" else MEMORY_SHARE_BESIDE_GPU
        share = 1 if settings.cache_gib else usual_share
        limits.append(share * spare_memory(torch.device("cpu")) * local_ranks())
    if folder:
        share = LARGEST_DISK_SHARE if settings.cache_gib else USUAL_DISK_SHARE
        limits.append(share * shutil.disk_usage(folder).free)
    capacity = int(min(limits))

    least = index_bytes(len(loader.reader.source))
    if not is_asked_for:
        least += int(SMALLEST_USEFUL_SHARE * loader.footprint.total)
    return CacheBudget(capacity, folder, takes_memory) if capacity > least else None
