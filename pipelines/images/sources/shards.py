"""A set of tar, zip or Parquet shards, whose names may state their splits."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from ....common.byte_files import ByteFile, download_ahead, open_bytes
from ....common.errors import UserError
from ....common.workers import Workers
from .archives import REMOTE_THREADS, Archives
from .base import Source, Split, combined_checksum, version_checksum
from .compression import TAR_SUFFIXES
from .cutting import cut, cut_records
from .joined import Joined
from .label_tables import apply_table_contents
from .labels import rename_classes, stated_classes
from .layout import OUTSIDE_SPLITS, arranged
from .parquets import PARQUET_SUFFIXES, Parquets
from .reading import Reading
from .skipped import leave_out_unread
from .splits import named_split, words
from .zips import ZIP_SUFFIXES

ARCHIVE_SUFFIXES = TAR_SUFFIXES + ZIP_SUFFIXES
SHARD_SUFFIXES = ARCHIVE_SUFFIXES + PARQUET_SUFFIXES


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def open_shards(path: Path, paths: list[Path], reading: Reading) -> Source:
    shards = list(Workers(REMOTE_THREADS).map(open_bytes, paths))
    download_ahead(shards)
    root = os.path.commonpath([shard.absolute().parent for shard in paths])
    relative = {shard: Path(shard.path.absolute()).relative_to(root) for shard in shards}
    groups: dict[Split | None, list[ByteFile]] = defaultdict(list)
    for shard in shards:
        groups[_split_of(relative[shard])].append(shard)
    splits = sorted(split for split in groups if split is not None)
    other_names = {tuple(words(str(shard.path))) for shard in groups[None]}
    if len(splits) < 2 or len(other_names) > len(splits):  # `train.tar` may be a class, like `bus.tar`
        return _open_alike(path, shards, reading)

    parts = [_open_alike(path, groups[split], reading) for split in splits]
    for split, part in zip(splits, parts, strict=True):
        part.splits = np.full(len(part), split, np.int8)
    prefixes = [_prefix(split, part) for split, part in zip(splits, parts, strict=True)]
    source = Joined(path, parts, prefixes)
    source.leave_out(OUTSIDE_SPLITS, [str(relative[shard]) for shard in groups[None]])
    return source


def _split_of(shard: Path) -> Split | None:
    splits = (named_split(part) for part in shard.parts)
    return next((split for split in splits if split is not None), None)


def _prefix(split: Split, part: Source) -> str:
    """Splits often use the same names, such as 0.jpg."""
    return "" if len(part) and part.name(0).startswith(f"{split}/") else f"{split}/"


def _open_alike(path: Path, shards: list[ByteFile], reading: Reading) -> Source:
    archives = [shard for shard in shards if shard.path.name.lower().endswith(ARCHIVE_SUFFIXES)]
    if archives and len(archives) < len(shards):
        raise UserError(f"{path} mixes tar or zip files with Parquet files. Give the folder or the files of one kind.")
    source = Archives(path, shards, reading) if archives else Parquets(path, shards, reading.label_column)
    source.stored_checksum = combined_checksum(map(version_checksum, shards))
    labelled_by_folders = not source.classes
    source.labels, source.classes = rename_classes(source.labels, stated_classes(source.classes))
    if not isinstance(source, Archives):
        return cut_records(source, reading)
    images = arranged(source, relabel=labelled_by_folders)
    unused = apply_table_contents(images, source.label_tables, source.holds, reading.label_column)
    leave_out_unread(images, unused)
    return cut(images, reading)
