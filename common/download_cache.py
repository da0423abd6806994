"""The machine's cache of remote bytes. All processes share it, and it stays within a budget."""

import fcntl
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from .errors import UserError
from .files import locked

PAGE_BYTES = 2**12
SEGMENT_BYTES = 2**22
CHECKSUM_BYTES = 4
DEFAULT_GIGABYTES = 100
LEFT_FREE_BYTES = 2 * 10**9  # so that checkpoints still fit
SUFFIX = ".viewmill"  # no other file is ever deleted
Fetch = Callable[[int, int], bytes]  # from a start to a stop within the segment


class Segment:
    """A stretch of one object, in a sparse file: its bytes, and then a checksum for each page that has been fetched.

    A page counts only if it matches its checksum, so a kill or a full disk leaves nothing wrong behind.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        self._file = descriptor
        self._size = size

    def close(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)
        os.close(self._file)

    def read(self, start: int, stop: int, fetch: Fetch) -> bytes:
        pages = range(start // PAGE_BYTES, _pages(stop))
        data, missing = self._load(pages)
        if missing:
            fcntl.flock(self._file, fcntl.LOCK_EX)  # whoever has the lock may be fetching these very pages
            data, missing = self._load(pages)
            data = bytearray(data)
            for run in _runs(missing):
                fetched = self._download(run, fetch)
                at = (run.start - pages.start) * PAGE_BYTES
                data[at : at + len(fetched)] = fetched
        first = start % PAGE_BYTES
        return bytes(memoryview(data)[first : first + stop - start])

    def fill(self, fetch: Fetch) -> None:
        """Fetch every page that has not been, unless another thread or process is at work here."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        checksums = self._stored_checksums(range(_pages(self._size)))
        for run in _runs([page for page, checksum in enumerate(checksums) if not checksum]):
            self._download(run, fetch)

    def _span(self, pages: range) -> tuple[int, int]:
        return pages.start * PAGE_BYTES, min(pages.stop * PAGE_BYTES, self._size)

    def _pread(self, size: int, offset: int) -> bytes:
        return os.pread(self._file, size, offset).ljust(size, b"\0")

    def _stored_checksums(self, pages: range) -> list[int]:
        stored = self._pread(len(pages) * CHECKSUM_BYTES, self._size + pages.start * CHECKSUM_BYTES)
        return np.frombuffer(stored, np.uint32).tolist()

    def _load(self, pages: range) -> tuple[bytes | bytearray, list[int]]:
        """The pages' bytes, and which of the pages are missing."""
        start, stop = self._span(pages)
        data = self._pread(stop - start, start)
        checks = zip(pages, _checksums(data), self._stored_checksums(pages), strict=True)
        return data, [page for page, found, stored in checks if found != stored]

    def _download(self, pages: range, fetch: Fetch) -> bytes:
        start, stop = self._span(pages)
        data = fetch(start, stop)
        checksums = np.array(_checksums(data), np.uint32)
        with suppress(OSError):  # on a full disk the pages stay missing
            os.pwrite(self._file, data, start)
            os.pwrite(self._file, checksums.tobytes(), self._size + pages.start * CHECKSUM_BYTES)
        return data


def _pages(size: int) -> int:
    return -(-size // PAGE_BYTES)


def _checksums(data: bytes) -> list[int]:
    """None of them is zero, which marks a page that was never written."""
    view = memoryview(data)
    return [zlib.crc32(view[at : at + PAGE_BYTES]) | 1 for at in range(0, len(data), PAGE_BYTES)]


def _runs(pages: list[int]) -> Iterator[range]:
    for _, group in groupby(enumerate(pages), lambda entry: entry[1] - entry[0]):
        run = [page for _, page in group]
        yield range(run[0], run[-1] + 1)


class DownloadCache:
    """When it is full, the oldest files of other data make room. Those of the data in use stay, and the rest of that
    data is not kept: in a shuffled order, replacing one image with another would gain nothing.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder = folder
        self._budget = budget
        self._in_use: WeakValueDictionary[str, object] = WeakValueDictionary()
        self._evictable: list[Path] | None = None

    def protect(self, key: str, owner: object) -> None:
        """Evict nothing of `key` while its owner lives."""
        self._in_use[key] = owner
        self._evictable = None

    def segment(self, key: str, number: int, size: int) -> Segment | None:
        """None if there is no room for it."""
        path = self._path(key, str(number))
        with suppress(OSError):
            if path.exists() or self._create(path, size + _pages(size) * CHECKSUM_BYTES):
                return Segment(os.open(path, os.O_RDWR), size)
        return None

    def recall(self, key: str, kind: str) -> bytes | None:
        """What `remember` stored, if it is whole."""
        with suppress(OSError, zlib.error):
            return zlib.decompress(self._path(key, kind).read_bytes())
        return None

    def remember(self, key: str, kind: str, content: bytes) -> None:
        path = self._path(key, kind)
        compressed = zlib.compress(content, 1)
        with suppress(OSError):
            if self._create(path, len(compressed)):
                path.write_bytes(compressed)

    def _path(self, key: str, part: str) -> Path:
        return self._folder / f"{key[:2]}/{key}.{part}{SUFFIX}"

    def _create(self, path: Path, size: int) -> bool:
        """Make the file at its full size, if the budget allows. A ledger holds the bytes that are taken."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with (self._folder / "ledger").open("a+") as ledger, locked(ledger.fileno()):
            if path.exists():
                return True
            ledger.seek(0)
            written = ledger.read()
            used = int(written) if written.isdecimal() else self._take_stock()
            used = self._make_room(used, _on_disk(size))
            fits = self._fits(used, _on_disk(size))
            ledger.truncate(0)
            ledger.write(str(used + fits * _on_disk(size)))
            ledger.flush()
            if fits:
                with path.open("xb") as file:
                    file.truncate(size)
        return fits

    def _fits(self, used: int, size: int) -> bool:
        return used + size <= self._budget and shutil.disk_usage(self._folder).free > size + LEFT_FREE_BYTES

    def _make_room(self, used: int, size: int) -> int:
        if self._evictable is None and not self._fits(used, size):
            used = self._take_stock()
        evictable = self._evictable or []
        while evictable and not self._fits(used, size):
            path = evictable.pop()
            with suppress(FileNotFoundError):  # another process has evicted it
                used -= _on_disk(path.stat().st_size)
                path.unlink()
        return used

    def _take_stock(self) -> int:
        """List what may be evicted, the oldest last, and count the bytes that are taken."""
        files = {path: path.stat() for path in self._folder.glob(f"??/*{SUFFIX}")}
        others = [path for path in files if path.name.partition(".")[0] not in self._in_use]
        self._evictable = sorted(others, key=lambda path: -files[path].st_mtime)
        return sum(_on_disk(status.st_size) for status in files.values())


def _on_disk(size: int) -> int:
    return _pages(size) * PAGE_BYTES


def download_cache() -> DownloadCache:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "viewmill")  # noqa: PTH118 (pathlib is slow)
    return _cache_in(os.environ.get("VIEWMILL_CACHE") or usual, os.environ.get("VIEWMILL_CACHE_GB"))


@cache
def _cache_in(folder: str, gigabytes: str | None) -> DownloadCache:
    try:
        budget = int(float(gigabytes or DEFAULT_GIGABYTES) * 1e9)
    except (ValueError, OverflowError) as error:
        raise UserError(f"VIEWMILL_CACHE_GB is a number of gigabytes, such as 200, and not {gigabytes!r}.") from error
    return DownloadCache(Path(folder, "downloads").expanduser().absolute(), budget)
