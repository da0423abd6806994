"""From the paths that a user gives to a source of images."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....common.errors import UserError
from .base import IMAGE_SUFFIXES, Source, is_image_name, select
from .beton import Beton
from .directory import open_folder
from .folder import Files
from .joined import Joined
from .labels import folder_labels, number_classes, printable, rename_classes, stated_classes
from .layout import arranged
from .pack import MAGIC, Pack, RecordFile
from .shards import is_shard_name, open_shards
from .skipped import describe_left_out

LISTING_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".jsonl", ".ndjson", ".txt.gz", ".csv.gz", ".tsv.gz")
REPEATED = "given more than once"

Paths = str | Path | Sequence[str | Path]


def existing_paths(where: Paths) -> list[Path]:
    paths = [Path(path).expanduser() for path in ([where] if isinstance(where, str | Path) else where)]
    if not paths:
        raise UserError("No path to any data was given.")
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            raise UserError(f"{path} does not exist.")
    return paths


def open_source(where: Paths, label_column: str | None = None) -> Source:
    """Every image, of all splits, in any mix of folders, lists, packs, .beton files and tar or Parquet shards."""
    return join(open_parts(where, label_column))


def open_parts(where: Paths, label_column: str | None) -> list[Source]:
    """A source for each path, except that shards which are given one by one make up a single set."""
    paths = existing_paths(where)
    shards = list(dict.fromkeys(path for path in paths if path.is_file() and is_shard_name(path.name)))
    parts = [_open(path, label_column) for path in paths if path not in shards]
    if shards:
        parts.append(open_shards(shards[0], shards, label_column))
    for part in parts:
        if not len(part):
            problem = f"{part.path} holds no images. viewmill looks for: {' '.join(IMAGE_SUFFIXES)}"
            raise UserError(" ".join([problem, *describe_left_out(part.left_out)]))
        escaped = [printable(name) for name in part.classes]
        if escaped != part.classes:
            part.labels, part.classes = rename_classes(part.labels, escaped)
    return parts if len(parts) == 1 else _without_repeats(parts)


def join(parts: Sequence[Source]) -> Source:
    if len(parts) == 1:
        return parts[0]
    return Joined(parts[0].path, parts, [name_prefix(part) for part in parts])


def name_prefix(part: Source) -> str:
    """What tells the part's names from those of other parts."""
    return f"{_base(part)}/".removeprefix("./")


def _base(part: Source) -> Path:
    """What the part's names start from."""
    name = part.path.name.lower()
    names_neighbours = part.path.is_file() and (name.endswith(LISTING_SUFFIXES) or is_image_name(name))
    return part.path.parent if names_neighbours else part.path


def _without_repeats(parts: list[Source]) -> list[Source]:
    """A file that an earlier path gave, such as by a folder above it, is used once.

    Images that are given one by one all stay, so that the rows of their embeddings match.
    """
    seen: set[str] = set()
    kept = []
    for part in parts:
        if is_image_name(part.path.name) and part.path.is_file():
            kept.append(part)
            continue
        base = _base(part).resolve()
        names = part.names()
        locations = [os.path.normpath(os.path.join(base, name)) for name in names]  # noqa: PTH118 (pathlib is slow)
        is_repeat = np.array([location in seen for location in locations])
        seen.update(locations)
        part.leave_out(REPEATED, [names[image] for image in np.flatnonzero(is_repeat)])
        kept.append(select(part, ~is_repeat))
    return kept


def _open(path: Path, label_column: str | None) -> Source:
    if path.is_dir():
        return open_folder(path, label_column)
    source = open_file(path, label_column)
    if isinstance(source, RecordFile):
        return source if source.states_splits else _arranged_records(source)
    return _with_stated_classes(source)


def open_file(path: Path, label_column: str | None) -> Source:
    """A list, a pack or an image, with its labels as they stand."""
    name = path.name.lower()
    if name.endswith(LISTING_SUFFIXES):
        from .listing import open_listing  # loads pyarrow, which folders and packs do without

        return open_listing(path, label_column)
    if name.endswith(".beton"):
        return Beton(path)
    if is_image_name(name):
        return Files(path, path.parent, [path.name], [None])
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC and not name.endswith(".pack"):
            raise UserError(f"{path} is not a pack, a list of files, or a tar or Parquet file; or it is damaged.")
    return Pack(path)


def _with_stated_classes(source: Source) -> Source:
    classes = stated_classes(source.classes)
    if classes != source.classes:
        source.labels, source.classes = rename_classes(source.labels, classes)
    return source


def _arranged_records(pack: RecordFile) -> Source:
    """A pack that does not state its splits still has the paths of the folder or the shards that it was made from."""
    names = pack.names()
    labels, classes = number_classes(folder_labels(names))
    if classes and classes == pack.classes and np.array_equal(labels, pack.labels):
        return arranged(pack, relabel=True)
    _with_stated_classes(pack)
    return arranged(pack, relabel=False) if is_shard_name(names[0].partition("/")[0]) else pack
