"""Decoded pictures, kept in a file that a machine's ranks share, so that later epochs decode nothing.

A JPEG is kept at each scale at which it was decoded, so the crops are the same with the cache as without it.
Nothing is ever evicted: every picture is as likely to be wanted next as any other.

The file holds the number of its bytes in use, an index entry for each image, and then the pictures.
"""

import math
import mmap
import os
import struct
import threading
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....common.files import locked
from ....common.progress import say
from ....common.shared_file import open_shared
from ..pixels import Pixels
from ..reader import Reader
from .base import REDUCTIONS

NUMBER = struct.Struct("<q")
SIZE = struct.Struct("<II")  # height and width
# For each reduction, the factor that the decoder gave for it, or 0; the full size; and each reduction's offset.
# The factors are written last and read first, so that a reader needs no lock.
ENTRY = struct.Struct("<4B4xII4q")
SIZE_AT = 8
OFFSETS_AT = 16
ALIGNMENT = 8
ZEROS_AT_ONCE = 2**20


class Entry(NamedTuple):
    factors: tuple[int, ...]
    size: tuple[int, int]
    offsets: tuple[int, ...]


def index_bytes(images: int) -> int:
    return NUMBER.size + images * ENTRY.size


class PictureCache:
    """Writes go through `pwrite`, since writing to a mapping on a full disk ends in SIGBUS. Reads copy nothing."""

    def __init__(self, reader: Reader, capacity: int, folder: Path | None) -> None:
        self._format = reader.format
        self._thread_lock = threading.Lock()
        self._is_writable = True

        def initialise(file: FileIO) -> None:
            end = index_bytes(len(reader.source))
            file.truncate(max(capacity, end))  # which takes no room yet
            for start in range(0, end, ZEROS_AT_ONCE):
                _write(file, start, bytes(min(ZEROS_AT_ONCE, end - start)))
            _write(file, 0, NUMBER.pack(end))

        self._file = open_shared(folder, lambda: f"{reader.source.fingerprint()} {reader.format!r}", initialise)
        self._mapping = mmap.mmap(self._file.fileno(), 0)
        self.capacity = len(self._mapping)  # the first rank to arrive decides it

    def size(self, image: int) -> tuple[int, int] | None:
        """The full height and width, if the picture is here at any scale."""
        entry = self._entry(image)
        return entry.size if any(entry.factors) else None

    def get(self, image: int, reduction: int) -> tuple[Pixels, int] | None:
        """What `Picture.decode` gave for this reduction."""
        entry = self._entry(image)
        slot = REDUCTIONS.index(reduction)
        factor = entry.factors[slot]
        if not factor:
            return None
        offset = entry.offsets[slot]
        shape = *SIZE.unpack_from(self._mapping, offset), self._format.channels
        return np.ndarray(shape, self._format.dtype, self._mapping, offset + SIZE.size), factor

    def has_room(self, pixels: int) -> bool:
        (used,) = NUMBER.unpack_from(self._mapping)
        return (
            self._is_writable and used + pixels * self._format.channels * self._format.dtype.itemsize <= self.capacity
        )

    def put(self, image: int, size: tuple[int, int], reduction: int, pixels: Pixels, factor: int) -> None:
        if not self._is_writable or factor not in REDUCTIONS:
            return
        try:
            offset = self._offset(image, factor) or self._append(pixels)
            if offset:
                self._publish(image, size, reduction, factor, offset)
        except OSError as error:
            with self._thread_lock:
                if self._is_writable:
                    say(f"No more decoded images can be cached ({error.strerror}). The rest are decoded each time.")
                self._is_writable = False

    def _entry(self, image: int) -> Entry:
        values = ENTRY.unpack_from(self._mapping, index_bytes(image))
        return Entry(values[:4], values[4:6], values[6:])

    def _offset(self, image: int, factor: int) -> int:
        """Of the picture at this scale, or 0. A PNG, say, has only one scale, which serves every reduction."""
        entry = self._entry(image)
        slot = REDUCTIONS.index(factor)
        return entry.offsets[slot] if entry.factors[slot] == factor else 0

    def _append(self, pixels: Pixels) -> int:
        """Where the picture now is, or 0 if there is no room for it."""
        length = ALIGNMENT * math.ceil((SIZE.size + pixels.nbytes) / ALIGNMENT)
        with self._thread_lock, locked(self._file.fileno()):
            (offset,) = NUMBER.unpack_from(self._mapping)
            if offset + length > self.capacity:
                return 0
            _write(self._file, 0, NUMBER.pack(offset + length))
        _write(self._file, offset, SIZE.pack(*pixels.shape[:2]))
        _write(self._file, offset + SIZE.size, pixels.data.cast("B"))
        return offset

    def _publish(self, image: int, size: tuple[int, int], reduction: int, factor: int, offset: int) -> None:
        entry = index_bytes(image)
        with self._thread_lock, locked(self._file.fileno()):
            known = self.size(image)
            if known is None:
                _write(self._file, entry + SIZE_AT, SIZE.pack(*size))
            elif known != size:  # the file has been replaced
                return
            for slot, each in enumerate(REDUCTIONS):
                if factor <= each <= reduction and not self._mapping[entry + slot]:
                    _write(self._file, entry + OFFSETS_AT + slot * NUMBER.size, NUMBER.pack(offset))
                    _write(self._file, entry + slot, bytes([factor]))


def _write(file: FileIO, offset: int, data: bytes | memoryview) -> None:
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        offset += written
        data = data[written:]
