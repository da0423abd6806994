"""What every source of images offers."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from functools import partial
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ....common.errors import UserError
from ....common.workers import Workers
from ...randomness import sample_ids
from ..pixels import BadImage
from .labels import rename_classes

Result = TypeVar("Result")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2"),
)
# macOS and Synology keep resource forks and thumbnails in these.
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
IMAGES_PER_TASK = 8
# A fingerprint reads as many files as fit in CHECKED_BYTES, within these bounds.
CHECKED_BYTES = 2**28
FEWEST_CHECKED = 32
MOST_CHECKED = 4096


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


class Split(IntEnum):
    TRAIN = 0
    VAL = 1
    TEST = 2

    def __str__(self) -> str:
        return self.name.lower()


class Source(ABC):
    """Named files in a fixed order. An image's id is its position."""

    path: Path
    labels: NDArray[np.int32]  # positions in `classes`, or UNLABELLED
    classes: list[str]
    sequential = False  # quick to read only in order and from one thread, so it is packed before training
    splits: NDArray[np.int8] | None = None  # each image's Split, if the set has splits
    left_out: Mapping[str, list[str]] = MappingProxyType({})  # by reason, the names of what was given but is not here
    stored_checksum: int | None = None  # of every image, if the source keeps one

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def name(self, image: int) -> str: ...

    def names(self) -> list[str]:
        return [self.name(image) for image in range(len(self))]

    def layout_names(self) -> list[str]:
        """The paths whose folders tell of splits and classes."""
        return self.names()

    @abstractmethod
    def read(self, image: int) -> bytes:
        """The file's bytes, or BadImage."""

    @abstractmethod
    def sizes(self) -> NDArray[np.int64]:
        """Each file's length in bytes."""

    def require_random_access(self) -> None:
        if self.sequential:
            raise UserError(f"Shards are only read in order. Convert them first: viewmill pack {self.path} data.pack")

    def fingerprint(self) -> str:
        """Checksums of the names and labels, of the sizes, and of the content. Moving the data keeps it."""
        sizes = self.sizes()
        content = self._sample_checksum(sizes) if self.stored_checksum is None else self.stored_checksum
        parts = zlib.crc32(self.names_and_labels()), zlib.crc32(sizes.tobytes()), content
        return "-".join(f"{part:08x}" for part in parts)

    def _sample_checksum(self, sizes: NDArray[np.int64]) -> int:
        affordable = int(CHECKED_BYTES / max(sizes.mean(), 1))
        sample = sample_ids(len(self), min(max(affordable, FEWEST_CHECKED), MOST_CHECKED))
        checksums = [each if isinstance(each, int) else 0 for _, each in self.map(zlib.crc32, sample, Workers())]
        return zlib.crc32(np.array(checksums, np.uint32).tobytes())

    def names_and_labels(self) -> bytes:
        return os.fsencode("\0".join([*self.classes, *self.names()])) + self.labels.tobytes()

    def leave_out(self, reason: str, names: list[str]) -> None:
        if names:
            self.left_out = {**self.left_out, reason: [*self.left_out.get(reason, []), *names]}

    def map(
        self, work: Callable[[bytes], Result], ids: Iterable[int], workers: Workers
    ) -> Iterator[tuple[int, Result | BadImage]]:
        """Apply `work` to each file in parallel, and yield (id, its result or its fault) in order."""

        def fetch(image: int) -> bytes | BadImage:
            return _or_fault(self.read, image)

        def finish(task: list[tuple[int, bytes | BadImage | None]]) -> list[tuple[int, Result | BadImage]]:
            results = []
            for image, fetched in task:
                data = fetch(image) if fetched is None else fetched
                results.append((image, data if isinstance(data, BadImage) else _or_fault(work, data)))
            return results

        entries = ((image, fetch(image) if self.sequential else None) for image in ids)
        for results in workers.map(finish, iter(partial(_next_task, entries), [])):
            yield from results


Argument = TypeVar("Argument")


def _next_task(entries: Iterator[Argument]) -> list[Argument]:
    return list(islice(entries, IMAGES_PER_TASK))


def _or_fault(work: Callable[[Argument], Result], argument: Argument) -> Result | BadImage:
    try:
        return work(argument)
    except BadImage as fault:
        return BadImage(str(fault))  # without the traceback, which holds the file's bytes


class Subset(Source):
    def __init__(self, whole: Source, ids: NDArray[np.int64]) -> None:
        self.path = whole.path
        self.classes = whole.classes
        self.labels = whole.labels[ids]
        self.sequential = whole.sequential
        self.splits = None if whole.splits is None else whole.splits[ids]
        self.left_out = whole.left_out
        self.stored_checksum = whole.stored_checksum
        self._whole = whole
        self._ids = ids

    def name(self, image: int) -> str:
        return self._whole.name(int(self._ids[image]))

    def names(self) -> list[str]:
        names = self._whole.names()
        return [names[image] for image in self._ids.tolist()]

    def read(self, image: int) -> bytes:
        return self._whole.read(int(self._ids[image]))

    def sizes(self) -> NDArray[np.int64]:
        return self._whole.sizes()[self._ids]


def select(source: Source, chosen: NDArray[np.bool_]) -> Source:
    """The chosen images, with only the classes that they have."""
    if chosen.all():
        return source
    subset = Subset(source, np.flatnonzero(chosen))
    present = set(np.unique(subset.labels).tolist())
    names = [name if label in present else None for label, name in enumerate(subset.classes)]
    subset.labels, subset.classes = rename_classes(subset.labels, names)
    return subset
