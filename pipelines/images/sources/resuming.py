"""Comparing a data set with the fingerprint that a stopped run stored."""

import zlib
from collections.abc import Sequence
from pathlib import Path

from ....common.workers import Workers
from ...randomness import sample_ids
from .base import PLAIN_SUFFIXES, Source
from .dataset import Dataset
from .folder import Files, walk
from .labels import folder_labels
from .opening import open_file
from .pack import Pack

CHANGES = ("images were added, removed, renamed or relabelled", "files changed in size", "files changed in content")


def describe_change(stored: str, current: str) -> str:
    """From the first part in which two of Source.fingerprint differ."""
    parts = zip(CHANGES, stored.split("-"), current.split("-"), strict=False)
    changes = [change for change, before, now in parts if before != now]
    is_comparable = "-" in stored and "-" in current
    return "other names, labels or contents" + (f": {changes[0]}" if is_comparable and changes else "")


def as_first_read(dataset: Dataset, paths: Sequence[Path], stored: str | None) -> Source | None:
    """The images that a run of version 0.1.0 began on, if they still have the one-part fingerprint that it stored.

    Such a run took every image below a folder, with the first folders as its classes. It can only go on with the
    same images in the same order.
    """
    if stored is None or "-" in stored or len(paths) > 1:
        return None
    if isinstance(dataset.train, Pack) and dataset.train.fingerprint() == stored:
        return dataset.train
    path = paths[0].expanduser()
    if path.is_dir():
        names = list(walk(str(path), lambda name: name.lower().endswith(PLAIN_SUFFIXES)))
        source: Source = Files(path, path, names, folder_labels(names))
    else:
        source = open_file(path, None)
    return source if _one_part_fingerprint(source) == stored else None


def _one_part_fingerprint(source: Source) -> str:
    if isinstance(source, Pack):
        return source.fingerprint()
    total = zlib.crc32(source.names_and_labels() + source.sizes().tobytes())
    for _, checksum in source.map(zlib.crc32, sample_ids(len(source), 32), Workers()):
        total ^= checksum if isinstance(checksum, int) else 0
    return f"{total:08x}"
