"""What every source of images offers."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ....common.errors import UserError
from ....common.workers import Workers
from ...randomness import sample_ids
from ..pixels import BadImage

Result = TypeVar("Result")
UNLABELLED = -1
NO_LABEL = ("unlabelled", "unlabeled")  # as the name of a folder, or in a column of labels
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2"),
)
# macOS and Synology keep resource forks and thumbnails in these.
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
IMAGES_PER_TASK = 8


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def number_classes(labels: Sequence[str | None]) -> tuple[NDArray[np.int32], list[str]]:
    classes = sorted({label for label in labels if label and label.lower() not in NO_LABEL})
    numbers: dict[str | None, int] = {label: number for number, label in enumerate(classes)}
    return np.array([numbers.get(label, UNLABELLED) for label in labels], np.int32), classes


def folder_labels(names: Sequence[str]) -> list[str | None]:
    """An image's class is the first folder in which paths differ; in a lone chain of folders, the last one."""
    folders = {name.rpartition("/")[0] for name in names}
    shared = os.path.commonprefix([folder.split("/") for folder in folders])  # noqa: RUF071 (of lists)
    depth = len(shared) - (len(folders) == 1)
    label_of = {folder: next(iter(folder.split("/")[depth:]), None) for folder in folders}
    return [label_of[name.rpartition("/")[0]] for name in names]


class Source(ABC):
    """Named files in a fixed order. An image's id is its position."""

    path: Path
    labels: NDArray[np.int32]  # positions in `classes`, or UNLABELLED
    classes: list[str]
    sequential = False  # quick to read only in order and from one thread, so it is packed before training

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def name(self, image: int) -> str: ...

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
        """Changes with any name, label or file size, or a sample's content. Moving the data keeps it."""
        names = "\0".join([*self.classes, *map(self.name, range(len(self)))])
        total = zlib.crc32(os.fsencode(names) + self.labels.tobytes() + self.sizes().tobytes())
        for _, checksum in self.map(zlib.crc32, sample_ids(len(self), 32), Workers()):
            total ^= checksum if isinstance(checksum, int) else 0
        return f"{total:08x}"

    def map(
        self, work: Callable[[bytes], Result], ids: Iterable[int], workers: Workers
    ) -> Iterator[tuple[int, Result | BadImage]]:
        """Apply `work` to each file in parallel, and yield (id, its result or its fault) in order."""

        def fetch(image: int) -> bytes | BadImage:
            return _or_fault(self.read, image)

        def finish(task: list[tuple[int, bytes | BadImage | None]]) -> list[tuple[int, Result | BadImage]]:
            files = ((image, fetch(image) if data is None else data) for image, data in task)
            return [(image, data if isinstance(data, BadImage) else _or_fault(work, data)) for image, data in files]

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
        self.path, self.classes, self.labels = whole.path, whole.classes, whole.labels[ids]
        self._whole, self._ids, self.sequential = whole, ids, whole.sequential

    def name(self, image: int) -> str:
        return self._whole.name(int(self._ids[image]))

    def read(self, image: int) -> bytes:
        return self._whole.read(int(self._ids[image]))

    def sizes(self) -> NDArray[np.int64]:
        return self._whole.sizes()[self._ids]
