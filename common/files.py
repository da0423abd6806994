"""The one way to the disk: viewmill replaces only what it can prove it wrote, and never leaves half of a file."""

import fcntl
import filecmp
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from .errors import UserError

WORK_PREFIX = ".viewmill-"  # of every file and folder that holds unfinished work

Proof = Callable[[Path], bool]  # true if viewmill wrote this file, and it is of the kind that is about to be written


def refuse_existing(path: Path, unless: Proof | None = None) -> None:
    """Raise UserError if `path` may not be written. Call it before slow work; `replacing` calls it again."""
    try:
        if os.path.lexists(path):
            is_plain_file = path.is_file() and not path.is_symlink()
            if not (is_plain_file and unless and unless(path)):
                raise UserError(f"{path} exists already. Remove it, or choose another name.")
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not folder.is_dir():
            raise UserError(f"Cannot write {path}: {folder} is not a folder.")
        if not os.access(folder, os.W_OK):
            raise UserError(f"Cannot write {path}: {folder} is read-only.")
    except OSError as error:
        raise _cannot_write(path, error) from error


@contextmanager
def replacing(path: Path, is_ours: Proof | None = None) -> Iterator[Path]:
    """Give a temporary path to write, which becomes `path` once it is whole and on the disk.

    A file that is there already is refused, unless `is_ours` vouches for it.
    """
    refuse_existing(path, is_ours)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=WORK_PREFIX, dir=path.parent) as folder:
            partial = Path(folder, path.name)
            partial.touch()
            usual_mode = partial.stat().st_mode  # safetensors would leave the file readable by its owner alone
            yield partial
            partial.chmod(usual_mode)
            publish(partial, path, is_ours)
    except OSError as error:
        raise _cannot_write(path, error) from error


def publish(partial: Path, path: Path, is_ours: Proof | None = None) -> None:
    """Give a whole file its final name, which may have been taken while the file was written."""
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    refuse_existing(path, is_ours)
    partial.replace(path)


def work_path(path: Path, purpose: str) -> Path:
    """A lasting name beside `path`, for unfinished work that a later command continues."""
    work = path.with_name(f"{WORK_PREFIX}{path.name}.{purpose}")
    refuse_existing(work, unless=Path.is_file)
    return work


def write_text(path: Path, text: str, is_ours: Proof | None = None) -> None:
    with replacing(path, is_ours) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def deliver(places: Mapping[Path, Path]) -> list[Path]:
    """Copy each file to its place. None appears until all are copied, so a failed delivery can be repeated."""
    missing = {source: place for source, place in places.items() if not is_copy(source, place)}
    for place in (missing or places).values():
        refuse_existing(place)
    with ExitStack() as copies:
        for source, place in missing.items():
            shutil.copyfile(source, copies.enter_context(replacing(place)))
    return list(places.values())


def is_copy(source: Path, place: Path) -> bool:
    return place.is_file() and filecmp.cmp(source, place, shallow=False)


@contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """Against other processes, which wait."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile


def _cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {path}: {error.strerror or error}.")
