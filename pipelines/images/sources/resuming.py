"""Comparing a data set with the fingerprint that a stopped run stored."""

import zlib
from collections.abc import Sequence
from pathlib import Path

from ....common.errors import UserError
from ....common.workers import Workers
from ...randomness import sample_ids
from .base import Source, is_image_name
from .dataset import Dataset, open_dataset
from .folder import Files, walk
from .labels import folder_labels
from .opening import existing_paths, open_file
from .pack import Pack

CHANGES = ("images were added, removed, renamed or relabelled", "files changed in size", "files changed in content")


def describe_change(stored: str, current: str) -> str:
    """From the first part in which two of Source.fingerprint differ."""
    parts = zip(CHANGES, stored.split("-"), current.split("-"), strict=False)
    changes = [change for change, before, now in parts if before != now]
    is_comparable = "-" in stored and "-" in current
    return "other names, labels or contents" + (f": {changes[0]}" if is_comparable and changes else "")


def open_for_run(paths: Sequence[Path], val: Path | None, stored: str | None) -> tuple[Dataset, str | None]:
    """The data for a new run, or for one that `stored` a fingerprint. That comes back if it was found to hold."""
    dataset = open_dataset(paths, val)
    if stored is None or "-" in stored or len(paths) > 1:
        return dataset, None
    if isinstance(dataset.train, Pack) and dataset.train.fingerprint() == stored:
        return dataset, None
    earlier = _as_first_read(paths[0], val, stored)
    return (earlier, stored) if earlier else (dataset, None)


def _as_first_read(path: Path, val: Path | None, stored: str) -> Dataset | None:
    """The data as version 0.1.0 read it, if it still has the one-part fingerprint that this version stored.

    Such a run took every image below a folder, with the first folders as its classes. It can only go on with the
    same images in the same order.
    """
    try:
        train = _plain(path)
    except UserError:
        return None
    if not len(train) or _one_part_fingerprint(train) != stored:
        return None
    return Dataset(train, _plain(val) if val else None, "--val")


def _plain(where: Path) -> Source:
    (path,) = existing_paths(where)
    if not path.is_dir():
        return open_file(path, None)
    names = list(walk(str(path), is_image_name))
    return Files(path, path, names, folder_labels(names))


def _one_part_fingerprint(source: Source) -> str:
    if isinstance(source, Pack):
        return source.fingerprint()
    total = zlib.crc32(source.names_and_labels() + source.sizes().tobytes())
    for _, checksum in source.map(zlib.crc32, sample_ids(len(source), 32), Workers()):
        total ^= checksum if isinstance(checksum, int) else 0
    return f"{total:08x}"
