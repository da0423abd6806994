"""What every source of images offers."""

import io
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ....common.byte_files import ByteFile, RemoteFile
from ....common.errors import UserError
from ....common.workers import Workers
from ...randomness import sample_ids
from ..pixels import BadImage
from .labels import rename_classes

PLAIN_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2"),
)
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
DICOM_SUFFIXES = (".dcm", ".dicom")
SLIDE_SUFFIXES = (".svs",)  # TIFFs by another name
IMAGE_SUFFIXES = PLAIN_SUFFIXES + HEIC_SUFFIXES + DICOM_SUFFIXES + SLIDE_SUFFIXES
# macOS and Synology keep resource forks and thumbnails in these.
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
IMAGES_PER_TASK = 8
BYTES_PER_TASK = 2**24
# A fingerprint reads as many files as fit in CHECKED_BYTES, within these bounds.
CHECKED_BYTES = 2**28
FEWEST_CHECKED = 32
MOST_CHECKED = 4096


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def combined_checksum(checksums: Iterable[int | None]) -> int | None:
    """The `stored_checksum` of several things together, if each has one."""
    each = list(checksums)
    return None if None in each else zlib.crc32(np.array(each, np.uint32).tobytes())


def version_checksum(file: ByteFile) -> int | None:
    """A store's own mark of a file's content, which saves downloading it for a fingerprint."""
    return zlib.crc32(file.version.encode()) if isinstance(file, RemoteFile) and file.version else None


class NeedsPacking(UserError):
    def __init__(self, command: str = "viewmill pack") -> None:
        super().__init__(
            "Videos, huge images, compressed tar files and Parquet files are only read in order. "
            f"Convert the data first, and then use data.pack in its place: {command}"
        )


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
    pack_command = ""  # that does so
    given_one_by_one = False  # the user named each file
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

    def open(self, image: int) -> BinaryIO:
        """As `read`, for files of which only a part is wanted."""
        return io.BytesIO(self.read(image))

    def local_path(self, image: int) -> str | None:
        """The image's absolute path, if it is a whole file on a local disk."""
        return None

    @abstractmethod
    def sizes(self) -> NDArray[np.int64]:
        """Each file's length in bytes."""

    def require_random_access(self) -> None:
        if self.sequential:
            raise NeedsPacking(self.pack_command)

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

    def map[Result](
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


def _next_task[Argument](entries: Iterator[tuple[int, Argument]]) -> list[tuple[int, Argument]]:
    """Large records, such as frames of video, go in smaller tasks."""
    task = []
    size = 0
    for image, fetched in entries:
        task.append((image, fetched))
        size += len(fetched) if isinstance(fetched, bytes) else 0
        if len(task) == IMAGES_PER_TASK or size >= BYTES_PER_TASK:
            break
    return task


def _or_fault[Argument, Result](work: Callable[[Argument], Result], argument: Argument) -> Result | BadImage:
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
        self.pack_command = whole.pack_command
        self.given_one_by_one = whole.given_one_by_one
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

    def open(self, image: int) -> BinaryIO:
        return self._whole.open(int(self._ids[image]))

    def local_path(self, image: int) -> str | None:
        return self._whole.local_path(int(self._ids[image]))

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
