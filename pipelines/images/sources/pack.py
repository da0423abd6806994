"""viewmill's pack: header, records, index, names, description. docs/loaders.md gives the layout."""

import json
import os
import struct
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ....common.errors import UserError
from .base import Source

MAGIC = b"VIEWMILL"
VERSION = 1
# magic, version, CRC-32 of all that follows the records, images, offset of the index, length of the names, file size
HEADER = struct.Struct("<8sIIQQQQ")
INDEX = np.dtype([("offset", "<u8"), ("name_end", "<u8"), ("size", "<u4"), ("crc", "<u4"), ("label", "<i4")])


class RecordFile(Source):
    """One file with a memory-mapped index.

    Records are read with pread. A page fault in a mapping would hold the GIL through the wait for the disk.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"Cannot open {path}: {error.strerror}.") from error
        weakref.finalize(self, os.close, self._file)
        self.length = os.fstat(self._file).st_size

    def damaged(self, what: str) -> UserError:
        return UserError(f"{self.path} is damaged: {what}. Copy or pack it again.")

    def bytes_at(self, offset: int, size: int) -> bytes:
        if offset + size > self.length or len(data := os.pread(self._file, size, offset)) < size:
            raise self.damaged("it is cut short")
        return data

    def mapped(self, offset: int, count: int, dtype: Any) -> NDArray[Any]:
        if not 0 < count * np.dtype(dtype).itemsize <= self.length - offset:
            raise self.damaged("it is cut short")
        return np.asarray(np.memmap(self.path, dtype, "r", offset, (count,)))


class Pack(RecordFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        magic, version, self._crc, count, start, names, length = HEADER.unpack(self.bytes_at(0, HEADER.size))
        if magic != MAGIC or version == 0:
            raise self.damaged("it does not start as a pack does")
        if version > VERSION:
            raise UserError(f"{path} is a pack of version {version}; this viewmill reads up to {VERSION}. Upgrade it.")
        if length != self.length:
            raise self.damaged(f"it has {self.length:,} bytes where {length:,} were written")
        tail = self.mapped(start, length - start, np.uint8)
        if _checksum([tail.data], count, names) != self._crc:
            raise self.damaged("its index fails its checksum")
        index, self._names, description = np.split(tail, np.cumsum([count * INDEX.itemsize, names]))
        self._index = index.view(INDEX)
        self.labels, self.classes = self._index["label"], json.loads(description.tobytes())["classes"]

    def name(self, image: int) -> str:
        ends = self._index["name_end"]
        return os.fsdecode(self._names[ends[image - 1] if image else 0 : ends[image]].tobytes())

    def read(self, image: int) -> bytes:
        offset, _, size, crc, _ = self._index[image].item()
        data = self.bytes_at(offset, size)
        if zlib.crc32(data) != crc:
            raise self.damaged(f"{self.name(image)} fails its checksum")
        return data

    def sizes(self) -> NDArray[np.int64]:
        return self._index["size"].astype(np.int64)

    def fingerprint(self) -> str:
        return f"{self._crc:08x}"


def _checksum(parts: Iterable[Any], count: int, names: int) -> int:
    crc = zlib.crc32(struct.pack("<QQ", count, names))
    for part in parts:
        crc = zlib.crc32(part, crc)
    return crc


class PackLayout:
    """Where the writer puts records, and what it adds to make them a pack."""

    def first_offset(self, count: int) -> int:
        return HEADER.size

    def place(self, offset: int, size: int) -> int:
        return offset

    def payload(self, record: bytes) -> bytes:
        return record

    def finish(self, file: BinaryIO, records: NDArray[Any], source: Source) -> None:
        names = [os.fsencode(source.name(image)) for image in records["image"].tolist()]
        index = np.zeros(len(records), INDEX)
        for column in ("offset", "size", "crc"):
            index[column] = records[column]
        index["label"], index["name_end"] = (source.labels[records["image"]], np.cumsum([len(name) for name in names]))
        tail = [index.tobytes(), b"".join(names), json.dumps({"classes": source.classes}).encode()]
        start = file.tell()
        file.writelines(tail)
        crc = _checksum(tail, len(index), len(tail[1]))
        header = HEADER.pack(MAGIC, VERSION, crc, len(index), start, len(tail[1]), file.tell())
        file.seek(0)
        file.write(header)
