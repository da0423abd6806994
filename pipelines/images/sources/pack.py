"""viewmill's pack: header, records, index, names, description. docs/packing.md gives the layout."""

import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from ....common.byte_files import open_bytes
from ....common.errors import UserError
from .base import Source, Split

MAGIC = b"VIEWMILL"
VERSION = 1
# magic, version, CRC-32 of all that follows the records, images, offset of the index, length of the names, file size
HEADER = struct.Struct("<8sIIQQQQ")
INDEX = np.dtype([("offset", "<u8"), ("name_end", "<u8"), ("size", "<u4"), ("crc", "<u4"), ("label", "<i4")])
ENTRY = struct.Struct("<QQIIi")  # one row of INDEX
CHUNK_BYTES = 2**22


class Entry(NamedTuple):
    offset: int
    name_end: int
    size: int
    crc: int
    label: int


class Description(TypedDict):
    classes: list[str]
    splits: NotRequired[list[tuple[str, int]]]  # runs of images, in order; empty if the set has no splits


class RecordFile(Source):
    """One file of records, with an index."""

    states_splits = False  # true of files whose description says what splits they have, if any

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = open_bytes(path, keep_open=True)
        self.length = self.file.length

    def damaged(self, what: str) -> UserError:
        return UserError(f"{self.path} is damaged: {what}. Copy or pack it again.")

    def bytes_at(self, offset: int, size: int) -> bytes:
        if offset < 0 or size < 0 or offset + size > self.length:
            raise self.damaged("it is cut short")
        data = self.file.read_at(offset, size)
        if len(data) < size:
            raise self.damaged("it is cut short")
        return data

    def chunks(self, offset: int, size: int, step: int = CHUNK_BYTES) -> Iterator[bytes]:
        for start in range(offset, offset + size, step):
            yield self.bytes_at(start, min(step, offset + size - start))

    def table(self, offset: int, count: int, dtype: np.dtype[np.void], field: str | None = None) -> NDArray[Any]:
        """`count` rows, or one field of them."""
        if count <= 0:
            raise self.damaged("it is cut short")
        step = CHUNK_BYTES // dtype.itemsize * dtype.itemsize
        parts = (np.frombuffer(chunk, dtype) for chunk in self.chunks(offset, count * dtype.itemsize, step))
        return np.concatenate([part[field].copy() if field else part for part in parts])

    def read_description(self, description: Description) -> None:
        self.classes = description["classes"]
        self.states_splits = "splits" in description
        runs = description.get("splits")
        if runs:
            splits = np.array([Split[name.upper()] for name, _ in runs], np.int8)
            self.splits = splits.repeat([count for _, count in runs])


class Pack(RecordFile):
    """Only the labels are kept in memory, so that every rank can open a pack of many millions."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        magic, version, checksum, count, self._index_start, name_bytes, length = HEADER.unpack(
            self.bytes_at(0, HEADER.size)
        )
        if magic != MAGIC or version == 0:
            raise self.damaged("it does not start as a pack does")
        if version > VERSION:
            raise UserError(f"{path} is a pack of version {version}; this viewmill reads up to {VERSION}. Upgrade it.")
        if length != self.length:
            raise self.damaged(f"it has {self.length:,} bytes where {length:,} were written")
        if _checksum(self.chunks(self._index_start, length - self._index_start), count, name_bytes) != checksum:
            raise self.damaged("its index fails its checksum")
        self.stored_checksum = checksum
        self.labels = self.table(self._index_start, count, INDEX, "label")
        self._names_start = self._index_start + count * INDEX.itemsize
        names_end = self._names_start + name_bytes
        self.read_description(json.loads(self.bytes_at(names_end, length - names_end)))
        self._stored_classes = self.classes

    def _entry(self, image: int) -> Entry:
        return Entry(*ENTRY.unpack(self.bytes_at(self._index_start + int(image) * ENTRY.size, ENTRY.size)))

    def name(self, image: int) -> str:
        start = self._entry(image - 1).name_end if image else 0
        return os.fsdecode(self.bytes_at(self._names_start + start, self._entry(image).name_end - start))

    def names(self) -> list[str]:
        ends = self.table(self._index_start, len(self), INDEX, "name_end").tolist()
        names = b"".join(self.chunks(self._names_start, ends[-1]))
        return [os.fsdecode(names[start:end]) for start, end in pairwise([0, *ends])]

    def read(self, image: int) -> bytes:
        entry = self._entry(image)
        data = self.bytes_at(entry.offset, entry.size)
        if zlib.crc32(data) != entry.crc:
            raise self.damaged(f"{self.name(image)} fails its checksum")
        return data

    def sizes(self) -> NDArray[np.int64]:
        return self.table(self._index_start, len(self), INDEX, "size").astype(np.int64)

    def fingerprint(self) -> str:
        """The index's checksum covers every record, but not labels that were changed after opening."""
        return f"{self.stored_checksum:08x}" if self.classes == self._stored_classes else super().fingerprint()


def _checksum(parts: Iterable[bytes], count: int, name_bytes: int) -> int:
    crc = zlib.crc32(struct.pack("<QQ", count, name_bytes))
    for part in parts:
        crc = zlib.crc32(part, crc)
    return crc


def describe(source: Source, images: NDArray[np.int64]) -> Description:
    """What a file of these images of the source says of them."""
    splits = [] if source.splits is None else source.splits[images].tolist()
    runs = [(str(Split(split)), len(list(run))) for split, run in groupby(splits)]
    return {"classes": source.classes, "splits": runs}


class PackLayout:
    """Where the writer puts records, and what it adds to make them a pack."""

    def first_offset(self, count: int) -> int:
        return HEADER.size

    def place(self, offset: int, size: int) -> int:
        return offset

    def payload(self, record: bytes) -> bytes:
        return record

    def finish(self, file: BinaryIO, records: NDArray[np.void], source: Source) -> None:
        names = [os.fsencode(source.name(image)) for image in records["image"].tolist()]
        index = np.zeros(len(records), INDEX)
        for column in ("offset", "size", "crc"):
            index[column] = records[column]
        index["label"] = source.labels[records["image"]]
        index["name_end"] = np.cumsum([len(name) for name in names])
        tail = [index.tobytes(), b"".join(names), json.dumps(describe(source, records["image"])).encode()]
        start = file.tell()
        file.writelines(tail)
        crc = _checksum(tail, len(index), len(tail[1]))
        header = HEADER.pack(MAGIC, VERSION, crc, len(index), start, len(tail[1]), file.tell())
        file.seek(0)
        file.write(header)
