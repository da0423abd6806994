"""Writing records to one file, atomically, and so that an interrupted job can continue.

Records go to OUT.partial. OUT.journal lists those that have reached the disk.
"""

import fcntl
import hashlib
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...common.errors import UserError
from ...common.files import PARTIAL_SUFFIX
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
    ]
)
SYNC_SECONDS = 1.0


class Record(NamedTuple):
    data: bytes
    height: int = 0
    width: int = 0


class Layout(Protocol):
    def first_offset(self, count: int) -> int: ...
    def place(self, offset: int, size: int) -> int: ...
    def payload(self, record: bytes) -> bytes: ...
    def finish(self, file: BinaryIO, records: NDArray[Any], source: Source) -> None: ...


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
    partial, journal_path = (out.with_name(out.name + suffix) for suffix in (PARTIAL_SUFFIX, ".journal"))
    job = hashlib.sha256(f"{settings} {len(source)} {source.fingerprint()}".encode()).digest()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        with journal_path.open("a+b") as journal, partial.open("r+b") as file:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            entries = np.zeros(len(source), ENTRY)
            count = _recover(journal, file, job, entries)
            start = int(entries["image"][count - 1]) + 1 if count else 0
            end = (
                int(entries["offset"][count - 1] + entries["size"][count - 1])
                if count
                else layout.first_offset(len(source))
            )
            if count:
                say(f"Continuing after {start:,} files.")
            file.truncate(end)
            file.seek(end)

            journalled, synced = count, time.monotonic()
            with Progress("packing", len(source), start) as progress:
                for image, result in source.map(convert, range(start, len(source)), workers):
                    if isinstance(result, BadImage) and not stand_in:
                        say(f"Bad file {source.name(image)}: {result}")
                        continue
                    record = stand_in if isinstance(result, BadImage) else result
                    assert record is not None
                    data = layout.payload(record.data)
                    offset = layout.place(end, len(data))
                    file.write(bytes(offset - end) + data)
                    entries[count] = (
                        image,
                        offset,
                        len(data),
                        zlib.crc32(data),
                        *record[1:],
                        record.data.startswith(RAW_MAGIC),
                    )
                    count, end = count + 1, offset + len(data)
                    if time.monotonic() - synced > SYNC_SECONDS:
                        _sync(file)  # first, so that the journal never runs ahead of the data
                        journal.write(entries[journalled:count].tobytes())
                        journal.flush()
                        journalled, synced = count, time.monotonic()
                        progress.update(image + 1)
            if count:
                layout.finish(file, entries[:count], source)
                _sync(file)
                partial.replace(out)
            journal_path.unlink()
    except BlockingIOError as error:
        raise UserError(f"Another process is writing {out}.") from error
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Repeat the command to continue.") from error
    if not count:
        partial.unlink()
        raise UserError(f"No image in {source.path} can be read.")
    return count


def _recover(journal: BinaryIO, file: BinaryIO, job: bytes, entries: NDArray[Any]) -> int:
    """Copy the entries of an earlier try at the same job into `entries`, and return how many there are."""
    journal.seek(0)
    written = journal.read() if journal.read(len(job)) == job else b""
    earlier = np.frombuffer(written, ENTRY, len(written) // ENTRY.itemsize)
    whole = (earlier["size"] > 0) & (earlier["offset"] + earlier["size"] <= os.fstat(file.fileno()).st_size)
    count = int(np.append(whole, False).argmin())
    entries[:count] = earlier[:count]
    journal.truncate(0)
    journal.write(job + entries[:count].tobytes())
    journal.flush()
    return count


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
