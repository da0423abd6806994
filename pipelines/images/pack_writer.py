"""Writing records to one file, atomically, and so that an interrupted job can continue.

Records go to a hidden partial file. A journal beside it lists those that have reached the disk.
"""

import fcntl
import os
import struct
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...common.errors import UserError
from ...common.files import publish, work_path
from ...common.progress import Progress, say
from ...common.workers import Workers
from .decode import RAW_MAGIC
from .pixels import BadImage
from .sources import Source

ENTRY = np.dtype(
    [
        ("image", "<i8"),
        ("offset", "<u8"),
        ("size", "<u4"),
        ("crc", "<u4"),
        ("height", "<u4"),
        ("width", "<u4"),
        ("raw", "?"),
        ("source_crc", "<u4"),  # of the file that the record was made from
    ]
)
JOB = struct.Struct("<II")  # checksums of the options, and of the names and labels
UNREAD_CRC = 0
SYNC_SECONDS = 1.0


class Record(NamedTuple):
    data: bytes
    height: int = 0
    width: int = 0


class Layout(Protocol):
    def first_offset(self, count: int) -> int: ...
    def place(self, offset: int, size: int) -> int: ...
    def payload(self, record: bytes) -> bytes: ...
    def finish(self, file: BinaryIO, records: NDArray[np.void], source: Source) -> None: ...


def write_records(
    source: Source,
    out: Path,
    layout: Layout,
    convert: Callable[[bytes], Record],
    settings: str,
    workers: Workers,
    stand_in: Record | None = None,
) -> int:
    """Bad files are left out, unless a `stand_in` keeps their places. Returns the number of records."""
    partial = work_path(out, "partial")
    journal_path = work_path(out, "journal")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        with journal_path.open("a+b") as journal, partial.open("r+b") as file:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            writer = _Writer(source, layout, file, journal)
            start = writer.resume(settings, workers)
            writer.write_from(start, convert, workers, stand_in)
            if len(writer.entries):
                layout.finish(file, writer.entries, source)
                file.flush()
                publish(partial, out)
            journal_path.unlink()
    except BlockingIOError as error:
        raise UserError(f"Another process is writing {out}.") from error
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Repeat the command to continue.") from error
    if not len(writer.entries):
        partial.unlink()
        raise UserError(f"No image in {source.path} can be read.")
    return len(writer.entries)


class _Writer:
    def __init__(self, source: Source, layout: Layout, file: BinaryIO, journal: BinaryIO) -> None:
        self._source = source
        self._layout = layout
        self._file = file
        self._journal = journal
        self._entries = np.zeros(len(source), ENTRY)
        self._count = 0
        self._journalled = 0
        self._end = layout.first_offset(len(source))

    @property
    def entries(self) -> NDArray[np.void]:
        return self._entries[: self._count]

    def resume(self, settings: str, workers: Workers) -> int:
        """Keep what an earlier try at the same job wrote, if it still holds. Returns the id to go on from."""
        job = JOB.pack(zlib.crc32(settings.encode()), zlib.crc32(self._source.names_and_labels()))
        earlier = self._unchanged(self._read_journal(job), workers)
        self._count = self._journalled = len(earlier)
        self._entries[: len(earlier)] = earlier
        self._journal.truncate(0)
        self._journal.write(job + earlier.tobytes())
        self._journal.flush()

        start = 0
        if len(earlier):
            last = earlier[-1]
            start = int(last["image"]) + 1
            self._end = int(last["offset"] + last["size"])
            say(f"Continuing after {start:,} files.")
        self._file.truncate(self._end)
        self._file.seek(self._end)
        return start

    def _read_journal(self, job: bytes) -> NDArray[np.void]:
        """The entries whose records are whole."""
        self._journal.seek(0)
        earlier_job = self._journal.read(JOB.size)
        if len(earlier_job) == JOB.size and earlier_job != job:
            same_settings = JOB.unpack(earlier_job)[0] == JOB.unpack(job)[0]
            change = "images were added, removed, renamed or relabelled" if same_settings else "the options changed"
            say(f"Starting again: since the earlier try, {change}.")
        written = self._journal.read() if earlier_job == job else b""
        earlier = np.frombuffer(written, ENTRY, len(written) // ENTRY.itemsize)
        length = os.fstat(self._file.fileno()).st_size
        is_whole = (earlier["size"] > 0) & (earlier["offset"] + earlier["size"] <= length)
        return earlier[: np.append(is_whole, False).argmin()]

    def _unchanged(self, earlier: NDArray[np.void], workers: Workers) -> NDArray[np.void]:
        """The entries before the first file that has changed. Every file is read, as sizes and dates prove nothing."""
        if not len(earlier):
            return earlier
        checksums = self._source.map(zlib.crc32, map(int, earlier["image"]), workers)
        with Progress("checking", len(earlier)) as progress:
            for done, (image, checksum) in enumerate(checksums):
                current = UNREAD_CRC if isinstance(checksum, BadImage) else checksum
                if current != earlier["source_crc"][done]:
                    say(f"{self._source.name(image)} has changed since the earlier try. Packing again from there.")
                    return earlier[:done]
                progress.update(done)
        return earlier

    def write_from(
        self, start: int, convert: Callable[[bytes], Record], workers: Workers, stand_in: Record | None
    ) -> None:
        def with_checksum(data: bytes) -> tuple[Record, int]:
            return convert(data), zlib.crc32(data)

        source = self._source
        synced = time.monotonic()
        with Progress("packing", len(source), start) as progress:
            for image, result in source.map(with_checksum, range(start, len(source)), workers):
                if not isinstance(result, BadImage):
                    self._append(image, *result)
                elif stand_in:
                    self._append(image, stand_in, UNREAD_CRC)
                else:
                    say(f"Bad file {source.name(image)}: {result}")
                if time.monotonic() - synced > SYNC_SECONDS:
                    self._checkpoint()
                    synced = time.monotonic()
                    progress.update(image + 1)

    def _append(self, image: int, record: Record, source_crc: int) -> None:
        data = self._layout.payload(record.data)
        offset = self._layout.place(self._end, len(data))
        self._file.write(bytes(offset - self._end) + data)
        is_raw = record.data.startswith(RAW_MAGIC)
        entry = (image, offset, len(data), zlib.crc32(data), record.height, record.width, is_raw, source_crc)
        self._entries[self._count] = entry
        self._count += 1
        self._end = offset + len(data)

    def _checkpoint(self) -> None:
        _sync(self._file)  # first, so that the journal never runs ahead of the data
        self._journal.write(self.entries[self._journalled :].tobytes())
        self._journal.flush()
        self._journalled = self._count


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
