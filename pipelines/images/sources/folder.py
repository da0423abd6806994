"""Loose image files: a flat, nested or class folder."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ....common.byte_files import HEADER_BUFFER, RemoteFile
from ....common.errors import UserError
from ....common.urls import ObjectInfo, Url
from ..pixels import BadImage
from .base import Source, combined_checksum, is_hidden, version_checksum
from .labels import number_classes


def walk(folder: str, wanted: Callable[[str], bool], hidden: list[str] | None = None) -> Iterator[str]:
    """Relative paths of the wanted files. Those of hidden files and folders are added to `hidden`."""
    return (name for name in _walk(folder, "", (), [] if hidden is None else hidden) if wanted(name))


def _walk(folder: str, prefix: str, above: tuple[str, ...], hidden: list[str]) -> Iterator[str]:
    """Links are followed, unless they lead back to a folder above."""
    real = os.path.realpath(folder)
    if any(Path(earlier).is_relative_to(real) for earlier in above):
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    for entry in entries:
        try:
            is_folder = entry.is_dir()
        except OSError:  # a loop of links
            is_folder = False
        if is_hidden(entry.name):
            hidden.append(prefix + entry.name + ("/" if is_folder else ""))
        elif is_folder:
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real), hidden)
        elif entry.is_symlink() or entry.is_file():
            yield prefix + entry.name


class Files(Source):
    """`names` are relative to `root`, or absolute."""

    def __init__(self, path: Path, root: Path, names: list[str], labels: Sequence[str | None]) -> None:
        self.path = path
        self.labels, self.classes = number_classes(labels)
        self._root = str(root.absolute())
        self._names = names

    def name(self, image: int) -> str:
        return self._names[image]

    def names(self) -> list[str]:
        return self._names

    def local_path(self, image: int) -> str:
        name = self._names[image]
        return name if name.startswith("/") else f"{self._root}/{name}"  # pathlib costs as much as a small decode

    def read(self, image: int) -> bytes:
        try:
            with open(self.local_path(image), "rb", buffering=0) as file:  # noqa: PTH123
                return file.readall()
        except OSError as error:
            raise self._fault(error) from error

    def open(self, image: int) -> BinaryIO:
        try:
            return Path(self.local_path(image)).open("rb")
        except OSError as error:
            raise self._fault(error) from error

    def _fault(self, error: OSError) -> Exception:
        if not os.path.isdir(self._root):  # noqa: PTH112 (never raises)
            return UserError(f"{self._root} has vanished. Bring it back, and repeat the command.")
        return BadImage(error.strerror)

    def sizes(self) -> NDArray[np.int64]:
        sizes = np.zeros(len(self), np.int64)
        for image in range(len(self)):
            try:
                sizes[image] = os.stat(self.local_path(image)).st_size  # noqa: PTH116
            except OSError:
                continue  # reported when it is read
        return sizes


class RemoteFiles(Source):
    """A file that cannot be fetched is an error and never a bad file: a stand-in would make a run depend on luck."""

    def __init__(self, path: Path, root: Url, objects: Mapping[str, ObjectInfo]) -> None:
        self.path = path
        self.labels, self.classes = number_classes([None] * len(objects))
        self.files = [RemoteFile(root / name, info) for name, info in objects.items()]
        self.stored_checksum = combined_checksum(map(version_checksum, self.files))
        self._names = list(objects)

    def name(self, image: int) -> str:
        return self._names[image]

    def read(self, image: int) -> bytes:
        return self.files[image].read_at(0, self.files[image].length)

    def open(self, image: int) -> BinaryIO:
        return self.files[image].stream(HEADER_BUFFER)

    def sizes(self) -> NDArray[np.int64]:
        return np.array([file.length for file in self.files], np.int64)
