"""The images in a set of tar and zip files, WebDataset shards among them."""

import json
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....common.byte_files import ByteFile, RemoteFile
from ....common.download_cache import download_cache
from ....common.workers import Workers
from .base import Source, is_hidden, is_image_name
from .label_tables import is_label_table
from .labels import number_classes
from .reading import Reading
from .skipped import leave_out_hidden, leave_out_unread
from .tars import Tar
from .webdataset import Member, samples
from .zips import ZIP_SUFFIXES, Zip

REMOTE_THREADS = 16  # they mostly wait
FEWEST_REMEMBERED = 500  # images; a smaller local archive is quickly listed again
INDEX_VERSION = 1
EXTRA_IMAGES = "further images of a WebDataset sample"


class Index(NamedTuple):
    """Of one archive. The first four lists have an entry for each image."""

    names: list[str]
    offsets: list[int]
    sizes: list[int]
    labels: list[str | None]
    extra_images: list[str]
    unused: list[str]
    hidden: list[str]
    tables: list[tuple[str, int, int]]


class Archives(Source):
    """Labels come from a sample's `.cls` file, or the `label` of its `.json` file."""

    def __init__(self, path: Path, shards: list[ByteFile], reading: Reading) -> None:
        self.path = path
        self.label_tables: dict[str, bytes] = {}
        self._archives: list[Tar | Zip] = []
        self._names: list[str] = []
        places = []
        labels: list[str | None] = []
        threads = REMOTE_THREADS if any(isinstance(shard, RemoteFile) for shard in shards) else 1
        for archive, index in Workers(threads).map(partial(_open_archive, reading), shards):
            places.append(np.array([[len(self._archives)] * len(index.names), index.offsets, index.sizes], np.int64))
            self._archives.append(archive)
            self._names += index.names
            labels += index.labels
            self._account_for(archive, index, is_alone=len(shards) == 1)
        self._places = np.concatenate(places, axis=1).T  # each image's archive, offset and size
        self.labels, self.classes = number_classes(labels)
        self.sequential = any(archive.sequential for archive in self._archives)
        # Shards may each number their files from zero.
        self._qualified = len(set(self._names)) < len(self._names)

    def _account_for(self, archive: Tar | Zip, index: Index, is_alone: bool) -> None:
        """Only an archive of a whole folder has a table of labels for it."""
        prefix = "" if is_alone else f"{archive.file.path.name}/"
        if is_alone:
            self.label_tables = {name: archive.read(Member(name, offset, size)) for name, offset, size in index.tables}
        self.leave_out(EXTRA_IMAGES, [prefix + name for name in index.extra_images])
        leave_out_unread(self, [prefix + name for name in index.unused if name not in self.label_tables])
        leave_out_hidden(self, [prefix + name for name in index.hidden])

    @cached_property
    def _name_set(self) -> set[str]:
        return set(self._names)

    def holds(self, name: str) -> bool:
        return name in self._name_set

    def layout_names(self) -> list[str]:
        return self._names

    def names(self) -> list[str]:
        return super().names() if self._qualified else self._names

    def name(self, image: int) -> str:
        if not self._qualified:
            return self._names[image]
        archive, member = self._locate(image)
        return f"{archive.file.path.name}/{member.name}"

    def _locate(self, image: int) -> tuple[Tar | Zip, Member]:
        archive, offset, size = self._places[image].tolist()
        return self._archives[archive], Member(self._names[image], offset, size)

    def read(self, image: int) -> bytes:
        archive, member = self._locate(image)
        return archive.read(member)

    def open(self, image: int) -> BinaryIO:
        archive, member = self._locate(image)
        return archive.open(member)

    def sizes(self) -> NDArray[np.int64]:
        return self._places[:, 2].copy()


def _open_archive(reading: Reading, file: ByteFile) -> tuple[Tar | Zip, Index]:
    """A tar file has no index of its own, so the one made here is kept in the machine's cache."""
    archive = Zip(file) if file.path.name.lower().endswith(ZIP_SUFFIXES) else Tar(file)
    kind = f"index{INDEX_VERSION}" + ("" if reading.fps is None else "-videos")
    remembered = download_cache().recall(file.key, kind)
    if remembered is not None:
        return archive, Index(*json.loads(remembered))
    index = _index(archive.members(), reading)
    if isinstance(file, RemoteFile) or len(index.names) >= FEWEST_REMEMBERED:
        download_cache().remember(file.key, kind, json.dumps(index).encode())
    return archive, index


def _index(members: list[Member], reading: Reading) -> Index:
    visible = []
    hidden = []
    for member in members:
        if any(map(is_hidden, member.name.split("/"))):
            hidden.append(member.name)
        else:
            visible.append(member)
    images = {member.name for member in visible if is_image_name(member.name)}
    others = [member.name for member in visible if member.name not in images]
    dicoms = [member.name for member in visible if member.is_dicom]
    found = samples(visible, images | reading.further_pictures(others, dicoms, len(images)))
    return Index(
        names=[image.name for image in found.images],
        offsets=[image.offset for image in found.images],
        sizes=[image.size for image in found.images],
        labels=found.labels,
        extra_images=found.extra_images,
        unused=found.unused,
        hidden=hidden,
        tables=[(member.name, member.offset, member.size) for member in visible if is_label_table(member.name)],
    )
