"""A set of tar or Parquet shards, whose names may state their splits."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from ....common.errors import UserError
from .base import Source, Split
from .joined import Joined
from .labels import rename_classes, stated_classes
from .layout import OUTSIDE_SPLITS, arranged
from .parquets import PARQUET_SUFFIXES, Parquets
from .splits import named_split, words
from .tars import TAR_SUFFIXES, Tars

SHARD_SUFFIXES = TAR_SUFFIXES + PARQUET_SUFFIXES


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def open_shards(path: Path, shards: list[Path], label_column: str | None) -> Source:
    root = Path(os.path.commonpath([shard.absolute().parent for shard in shards]))
    groups: dict[Split | None, list[Path]] = defaultdict(list)
    for shard in shards:
        groups[_split_of(shard.absolute().relative_to(root))].append(shard)
    splits = sorted(split for split in groups if split is not None)
    other_names = {tuple(words(str(shard))) for shard in groups[None]}
    if len(splits) < 2 or len(other_names) > len(splits):  # `train.tar` may be a class, like `bus.tar`
        return _open_alike(path, shards, label_column)

    parts = [_open_alike(path, groups[split], label_column) for split in splits]
    for split, part in zip(splits, parts, strict=True):
        part.splits = np.full(len(part), split, np.int8)
    prefixes = [_prefix(split, part) for split, part in zip(splits, parts, strict=True)]
    source = Joined(path, parts, prefixes)
    source.leave_out(OUTSIDE_SPLITS, [str(shard.absolute().relative_to(root)) for shard in groups[None]])
    return source


def _split_of(shard: Path) -> Split | None:
    splits = (named_split(part) for part in shard.parts)
    return next((split for split in splits if split is not None), None)


def _prefix(split: Split, part: Source) -> str:
    """Splits often use the same names, such as 0.jpg."""
    return "" if len(part) and part.name(0).startswith(f"{split}/") else f"{split}/"


def _open_alike(path: Path, shards: list[Path], label_column: str | None) -> Source:
    tars = [shard for shard in shards if shard.name.lower().endswith(TAR_SUFFIXES)]
    if tars and len(tars) < len(shards):
        raise UserError(f"{path} mixes tar and Parquet files. Give the folder or the files of one kind.")
    source = Tars(path, shards) if tars else Parquets(path, shards, label_column)
    labelled_by_folders = not source.classes
    source.labels, source.classes = rename_classes(source.labels, stated_classes(source.classes))
    return arranged(source, relabel=labelled_by_folders) if tars else source
