"""Files that any thread may read at any offset, on a local disk or in a remote store."""

import hashlib
import io
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Buffer, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from .download_cache import SEGMENT_BYTES, download_cache
from .errors import UserError, cannot_read
from .urls import ObjectInfo, Url

HEADER_BUFFER = 2**13  # for hopping from header to header, without fetching what lies between
STREAM_BUFFER = 2**20
DOWNLOAD_THREADS = 8


class ByteFile(ABC):
    def __init__(self, path: Path, length: int, version: str) -> None:
        self.path = path
        self.length = length
        self.version = version
        self.key = hashlib.sha256(os.fsencode(f"{path.absolute()}\0{length}\0{version}")).hexdigest()[:32]

    @abstractmethod
    def read_at(self, offset: int, size: int) -> bytes:
        """Fewer bytes only where the file ends. A failure is a UserError."""

    def stream(self, buffer: int = STREAM_BUFFER, start: int = 0, size: int | None = None) -> BinaryIO:
        """The file, or a part of it, for libraries that want a file object."""
        return io.BufferedReader(_Window(self, start, self.length if size is None else size), buffer)


class LocalFile(ByteFile):
    """It is read with pread and never mapped. A page fault would hold the GIL through the wait for the disk, and would
    kill the process if the file were cut short meanwhile.

    Without `keep_open` each read opens it anew, as a set may have more shards than a process may open.
    """

    def __init__(self, path: Path, keep_open: bool) -> None:
        self._location = str(path.absolute())
        self._descriptor: int | None = None
        try:
            status = path.stat()
            if keep_open:
                self._descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor)
        except OSError as error:
            raise UserError(f"Cannot open {path}: {error.strerror}.") from error
        super().__init__(path, status.st_size, f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}")

    def read_at(self, offset: int, size: int) -> bytes:
        try:
            if self._descriptor is not None:
                return os.pread(self._descriptor, size, offset)
            with io.FileIO(self._location) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise cannot_read(self.path, error) from error


class RemoteFile(ByteFile):
    """It is read through the machine's download cache."""

    path: Url

    def __init__(self, url: Url, info: ObjectInfo) -> None:
        super().__init__(url, info.size, info.version)
        self._cache = download_cache()
        self._cache.protect(self.key, self)

    def read_at(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.length)
        if stop <= offset:
            return b""
        numbers = range(offset // SEGMENT_BYTES, (stop - 1) // SEGMENT_BYTES + 1)
        return b"".join([self._read_segment(number, offset, stop) for number in numbers])

    def _read_segment(self, number: int, start: int, stop: int) -> bytes:
        first = max(start - number * SEGMENT_BYTES, 0)
        last = min(stop - number * SEGMENT_BYTES, SEGMENT_BYTES)
        segment = self._cache.segment(self.key, number, self._segment_size(number))
        if segment is None:
            return self._fetch(number, first, last)
        with closing(segment):
            return segment.read(first, last, partial(self._fetch, number))

    def download(self, number: int) -> bool:
        """Bring a segment into the cache. False if there is no room."""
        segment = self._cache.segment(self.key, number, self._segment_size(number))
        if segment is None:
            return False
        with closing(segment):
            segment.fill(partial(self._fetch, number))
        return True

    def _segment_size(self, number: int) -> int:
        return min(self.length - number * SEGMENT_BYTES, SEGMENT_BYTES)

    def _fetch(self, number: int, start: int, stop: int) -> bytes:
        return self.path.fetch(number * SEGMENT_BYTES + start, number * SEGMENT_BYTES + stop)


def open_bytes(path: Path, keep_open: bool = False) -> ByteFile:
    return RemoteFile(path, path.describe()) if isinstance(path, Url) else LocalFile(path, keep_open)


def download_ahead(files: Sequence[ByteFile]) -> None:
    """Fill the cache with the remote ones in the background, for as long as they are in use and there is room.

    It goes from the end, and so meets whoever is reading the files' headers from the start.
    """
    remote = [weakref.ref(file) for file in files if isinstance(file, RemoteFile)]
    segments = _segments_from_end(remote)
    lock = threading.Lock()

    def download_next() -> bool:
        with lock:
            reference, number = next(segments, (None, 0))
        file = reference() if reference else None
        return file is not None and file.download(number)

    def work() -> None:
        with suppress(UserError):  # the read that needs these bytes tries again, and reports
            while download_next():
                pass

    for _ in range(DOWNLOAD_THREADS if remote else 0):
        threading.Thread(target=work, name="viewmill-download", daemon=True).start()


def _segments_from_end(files: list["weakref.ref[RemoteFile]"]) -> Iterator[tuple["weakref.ref[RemoteFile]", int]]:
    for reference in reversed(files):
        length = getattr(reference(), "length", 0)
        for start in reversed(range(0, length, SEGMENT_BYTES)):
            yield reference, start // SEGMENT_BYTES


class _Window(io.RawIOBase):
    def __init__(self, file: ByteFile, start: int, size: int) -> None:
        self.name = str(file.path)  # pydicom asks for it
        self._file = file
        self._start = start
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a seek leads to before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer)
        data = self._take(len(target))
        target[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        size = min(most, self._size - self._position)
        data = self._file.read_at(self._start + self._position, size) if size > 0 else b""
        self._position += len(data)
        return data
