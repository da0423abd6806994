"""FFCV's .beton files, read and written without FFCV.

The format has no place for file or class names. Ours keep them in a note that lies between the last
record and the allocation table, where FFCV does not look.
"""

import json
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ....common.errors import UserError
from ..decode import RAW_HEADER, RAW_MAGIC, raw_header
from .base import Source, version_checksum
from .labels import UNLABELLED
from .pack import Description, RecordFile, describe

VERSION = 2
HEADER = struct.Struct("<HHIQQ")  # version, fields, page size, images, offset of the allocation table
FIELD = struct.Struct("<B16s1024x")  # type, name
FLOAT, INTEGER, IMAGE, BYTES, ARRAY, JSON, TENSOR = range(7)
JPEG_MODE = 0
RAW_MODE = 1
IMAGE_ENTRY = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("offset", "<u8")])
POINTER_AND_SIZE = np.dtype([("offset", "<u8"), ("size", "<u8")])
ENTRIES = {FLOAT: "<f8", INTEGER: "<i8", IMAGE: IMAGE_ENTRY, ARRAY: "<u8", TENSOR: "<u8"} | dict.fromkeys(
    (BYTES, JSON), POINTER_AND_SIZE
)
ALLOCATION = np.dtype([("image", "<u8"), ("offset", "<u8"), ("size", "<u8")])
SMALLEST_PAGE = 2**23
NOTE_MAGIC = b"VIEWMILL"
NOTE_VERSION = 1
NOTE_END = struct.Struct("<8sIQ")  # magic, version, length of the compressed JSON before this
LONGEST_SIDE = 65535


class Note(Description):
    names: list[str]


def _row_type(kinds: list[int]) -> np.dtype[np.void]:
    return np.dtype([("", ENTRIES[kind]) for kind in kinds], align=True)


class Beton(RecordFile):
    """Uses the first image field, and the integer field named `label`, or else the first one."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        version, field_count, _, count, table = HEADER.unpack(self.bytes_at(0, HEADER.size))
        if version != VERSION:
            raise UserError(f"{path} is damaged, or a .beton file of version {version}. viewmill reads {VERSION}.")
        fields = list(FIELD.iter_unpack(self.bytes_at(HEADER.size, field_count * FIELD.size)))
        kinds = [kind for kind, _ in fields]
        self.fields = [name.rstrip(b"\0").decode(errors="replace") for _, name in fields]
        if IMAGE not in kinds or not set(kinds) <= set(ENTRIES):
            raise UserError(f"{path} needs an RGBImageField, and no field of a custom type.")
        rows = self.table(HEADER.size + field_count * FIELD.size, count, _row_type(kinds))
        self.image_field = self.fields[kinds.index(IMAGE)]
        self.entries = rows[f"f{kinds.index(IMAGE)}"]
        self._sizes = self._record_sizes(table)
        self.stored_checksum = version_checksum(self.file)

        note = self._read_note(table)
        self._names = note["names"] if note else None
        self._read_labels(rows, kinds, note)

    def _read_labels(self, rows: NDArray[np.void], kinds: list[int], note: Note | None) -> None:
        integers = [at for at, kind in enumerate(kinds) if kind == INTEGER]
        integers.sort(key=lambda at: self.fields[at] != "label")
        values = rows[f"f{integers[0]}"] if integers else np.full(len(rows), UNLABELLED)
        known = np.arange(len(note["classes"])) if note else np.unique(values[values >= 0])
        self.read_description(note or {"classes": [str(value) for value in known], "splits": []})
        self.labels = np.where(values >= 0, np.searchsorted(known, values), UNLABELLED).astype(np.int32)

    def _record_sizes(self, table: int) -> NDArray[np.int64]:
        allocations = self.table(table, (self.length - table) // ALLOCATION.itemsize, ALLOCATION)
        offsets = self.entries["offset"]
        order = np.argsort(allocations["offset"])
        positions = np.searchsorted(allocations["offset"][order], offsets).clip(max=len(order) - 1)
        found = allocations[order[positions]]
        overruns = (found["size"] > table) | (offsets + found["size"] > table)  # the sum alone may wrap round
        if (found["offset"] != offsets).any() or overruns.any():
            raise self.damaged("its allocation table does not match its images")
        return found["size"].astype(np.int64)

    def _read_note(self, table: int) -> Note | None:
        magic, version, size = NOTE_END.unpack(self.bytes_at(table - NOTE_END.size, NOTE_END.size))
        if magic != NOTE_MAGIC:
            return None
        if version > NOTE_VERSION:
            raise UserError(f"{self.path} was written by a newer viewmill (version {version}). Upgrade this one.")
        compressed = self.bytes_at(table - NOTE_END.size - size, size)
        try:
            return json.loads(zlib.decompress(compressed))
        except zlib.error as error:
            raise self.damaged("its list of names is unreadable") from error

    def name(self, image: int) -> str:
        return self._names[image] if self._names else str(image)

    def read(self, image: int) -> bytes:
        mode, width, height, offset = self.entries[image].item()
        data = self.bytes_at(offset, int(self._sizes[image]))
        return raw_header(height, width) + data if mode == RAW_MODE else data

    def sizes(self) -> NDArray[np.int64]:
        return self._sizes


class BetonLayout:
    """Fields `image` and `label`."""

    row = _row_type([IMAGE, INTEGER])

    def first_offset(self, count: int) -> int:
        return HEADER.size + 2 * FIELD.size + count * self.row.itemsize

    def place(self, offset: int, size: int) -> int:
        """FFCV's process cache loads whole pages, so no record may straddle two."""
        page = _page_for(size)
        return offset if offset // page == (offset + size - 1) // page else -(-offset // page) * page

    def payload(self, record: bytes) -> bytes:
        return record[RAW_HEADER.size :] if record.startswith(RAW_MAGIC) else record

    def finish(self, file: BinaryIO, records: NDArray[np.void], source: Source) -> None:
        names = [source.name(image) for image in records["image"].tolist()]
        note = zlib.compress(json.dumps({"names": names, **describe(source, records["image"])}).encode(), 1)
        file.write(note + NOTE_END.pack(NOTE_MAGIC, NOTE_VERSION, len(note)))
        table = file.tell()
        allocations = np.zeros(len(records), ALLOCATION)
        allocations["image"] = np.arange(len(records))
        allocations["offset"] = records["offset"]
        allocations["size"] = records["size"]
        rows = np.zeros(len(records), self.row)
        for column in ("width", "height", "offset"):
            rows["f0"][column] = records[column]
        rows["f0"]["mode"] = np.where(records["raw"], RAW_MODE, JPEG_MODE)
        rows["f1"] = source.labels[records["image"]]
        file.write(allocations.tobytes())
        file.seek(0)
        file.write(HEADER.pack(VERSION, 2, _page_for(int(records["size"].max())), len(records), table))
        file.write(FIELD.pack(IMAGE, b"image") + FIELD.pack(INTEGER, b"label") + rows.tobytes())


def _page_for(size: int) -> int:
    return max(SMALLEST_PAGE, 1 << (size - 1).bit_length())
