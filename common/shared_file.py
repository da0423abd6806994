"""A file without a name, which the ranks of one machine share.

The system frees it when the last of them ends, even by a kill, so nothing is ever left to clean up or to go stale.
"""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import psutil


def open_shared(folder: Path | None, identity: Callable[[], str], initialise: Callable[[FileIO], None]) -> FileIO:
    """The file that another rank of this launch has for the same `identity`, or else a new one.

    Its content is in `folder`, or in memory if that is None.
    """
    port = os.environ.get("MASTER_PORT")  # no two launches on a machine have the same
    if port is None:
        return _create("viewmill-cache", folder, initialise)
    digest = hashlib.sha256(os.fsencode(f"{port} {folder} {identity()}")).hexdigest()
    name = f"viewmill-cache-{digest[:32]}"
    with _one_rank_at_a_time():
        return _find(name) or _create(name, folder, initialise)


def _create(name: str, folder: Path | None, initialise: Callable[[FileIO], None]) -> FileIO:
    if folder is None and hasattr(os, "memfd_create"):
        descriptor = os.memfd_create(name)
    else:
        descriptor, path = tempfile.mkstemp(prefix=name, dir=folder)
        Path(path).unlink()
    file = FileIO(descriptor, "r+")
    initialise(file)
    return file


def _find(name: str) -> FileIO | None:
    """Linux lists a process's open files under the names that they once had, and lets its owner open them again."""
    for process in _launch_processes():
        with suppress(OSError):  # it has ended, or it is another user's
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(FileNotFoundError):  # closed since it was listed
                    if name in link.readlink().name and link.stat().st_uid == os.geteuid():
                        return FileIO(link, "r+")
    return None


def _launch_processes() -> list[psutil.Process]:
    """Ranks are children of one launcher, or, as with Lightning, children of the first rank."""
    own = psutil.Process()
    parent = own.parent()
    relatives = [parent, *parent.children()] if parent else [own]
    return [*relatives, *own.children()]


@contextmanager
def _one_rank_at_a_time() -> Iterator[None]:
    descriptor = os.open(tempfile.gettempdir(), os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems lock no folder, and ranks may then not share
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
