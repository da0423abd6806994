"""From the paths that a user gives to a source of images."""

import os
import shlex
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np

from ....common.byte_files import HEADER_BUFFER, download_ahead, open_bytes
from ....common.errors import UserError
from ....common.urls import Url, as_path
from .base import IMAGE_SUFFIXES, NeedsPacking, Source, is_image_name, select
from .beton import Beton
from .cutting import cut, cut_records
from .directory import open_folder
from .folder import Files, RemoteFiles
from .joined import Joined
from .labels import folder_labels, folder_of, number_classes, rename_classes, stated_classes, with_escaped_bytes
from .layout import arranged
from .pack import MAGIC, Pack, RecordFile
from .reading import Reading, is_video_name, may_be_dicom, starts_as_dicom
from .shards import is_shard_name, open_shards
from .skipped import describe_left_out
from .trees import expand_braces, is_pattern, list_folder, matching

LISTING_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".jsonl", ".ndjson", ".txt.gz", ".csv.gz", ".tsv.gz")
REPEATED = "given more than once"

Paths = str | Path | Sequence[str | Path]


def given_paths(where: Paths) -> list[Path]:
    given = [where] if isinstance(where, str | Path) else where
    if not given:
        raise UserError("No path to any data was given.")
    return [as_path(path).expanduser() for path in given]


def open_source(where: Paths, label_column: str | None = None) -> Source:
    """Every image, of all splits, in any mix of folders, patterns, lists, packs, archives and shards."""
    return join(open_parts(where, Reading(label_column, at_random=True)))


def open_parts(where: Paths, reading: Reading) -> list[Source]:
    """A source for each path, except that images or shards which are given one by one make up a single set."""
    given = given_paths(where)
    command = shlex.join(["viewmill", "pack", *map(str, given), "data.pack"])
    try:
        parts = _open_all([path for pattern in given for path in expand_braces(pattern)], reading)
    except NeedsPacking:
        raise NeedsPacking(command) from None
    for part in parts:
        part.pack_command = command
        if not len(part):
            problem = f"{part.path} holds no images. viewmill looks for: {' '.join(IMAGE_SUFFIXES)}"
            raise UserError(" ".join([problem, *describe_left_out(part.left_out)]))
        escaped = [with_escaped_bytes(name) for name in part.classes]
        if escaped != part.classes:
            part.labels, part.classes = rename_classes(part.labels, escaped)
    return parts if len(parts) == 1 else _without_repeats(parts)


def _open_all(paths: list[Path], reading: Reading) -> list[Source]:
    parts = []
    shards: list[Path] = []
    for kind, group in groupby(paths, _kind):
        if kind == "shard":
            shards += group
        elif kind == "picture" and len(paths) > 1:
            parts.append(_open_pictures(list(group), reading))
        elif kind == "pattern":
            parts += [part for pattern in group for part in _open_pattern(pattern, reading)]
        else:
            parts += [_open(path, reading) for path in group]
    if shards:
        parts.append(open_shards(shards[0], list(dict.fromkeys(shards)), reading))
    return parts


def _kind(path: Path) -> Literal["shard", "picture", "pattern", "other"]:
    if isinstance(path, Url):
        if is_pattern(path):
            return "pattern"
        if is_shard_name(path.name):
            return "shard"  # asking after each of thousands, one by one, would take minutes
        if path.exists():
            return "other"
    elif os.path.isfile(path):  # noqa: PTH113 (never raises)
        if is_shard_name(path.name):
            return "shard"
        return "picture" if _is_picture(path) else "other"
    elif os.path.exists(path):  # noqa: PTH110 (never raises)
        return "other"
    elif is_pattern(path):
        return "pattern"
    raise UserError(f"{path} does not exist.")


def _is_picture(path: Path) -> bool:
    if is_image_name(path.name) or is_video_name(path.name):
        return True
    return may_be_dicom(path.name) and starts_as_dicom(open_bytes(path).stream(HEADER_BUFFER))


def _open_pictures(paths: list[Path], reading: Reading) -> Source:
    """They keep their order and their repeats, so that the rows of their embeddings match."""
    names = [str(path) for path in paths]
    has_folders = len({folder_of(name) for name in names}) > 1
    labels = folder_labels(names) if has_folders else [None] * len(names)
    source = Files(Path(), Path(), names, labels)
    source.given_one_by_one = True
    return cut(source, reading)


def _open_pattern(pattern: Path, reading: Reading) -> list[Source]:
    """The matches are read as a folder that holds nothing else, unless each is a data set of its own."""
    tree = matching(pattern)
    if all(name.lower().endswith((*LISTING_SUFFIXES, ".pack", ".beton")) for name in tree.names):
        return [_open(tree.root / name, reading) for name in tree.names]
    return [open_folder(tree, reading)]


def join(parts: Sequence[Source]) -> Source:
    if len(parts) == 1:
        return parts[0]
    return Joined(parts[0].path, parts, [name_prefix(part) for part in parts])


def name_prefix(part: Source) -> str:
    """What tells the part's names from those of other parts."""
    return f"{_base(part)}/".removeprefix("./")


def _base(part: Source) -> Path:
    """What the part's names start from."""
    is_listing = part.path.name.lower().endswith(LISTING_SUFFIXES) and part.path.is_file()
    names_neighbours = is_listing or part.given_one_by_one
    return part.path.parent if names_neighbours else part.path


def _without_repeats(parts: list[Source]) -> list[Source]:
    """A file that an earlier path gave, such as by a folder above it, is used once."""
    seen: set[str] = set()
    kept = []
    for part in parts:
        if part.given_one_by_one:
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


def _open(path: Path, reading: Reading) -> Source:
    if path.is_dir():
        return open_folder(list_folder(path), reading)
    source = open_file(path, reading.label_column)
    if isinstance(source, RecordFile):
        download_ahead([source.file])
        return cut_records(source if source.states_splits else _arranged_records(source), reading)
    return cut(_with_stated_classes(source), reading)


def open_file(path: Path, label_column: str | None) -> Source:
    """A list, a pack or an image, with its labels as they stand."""
    name = path.name.lower()
    if name.endswith(LISTING_SUFFIXES):
        if isinstance(path, Url):
            raise UserError(f"{path} is a list, and lists are only read from a local disk. Give the images' folder.")
        from .listing import open_listing  # loads pyarrow, which folders and packs do without

        return open_listing(path, label_column)
    if name.endswith(".beton"):
        return Beton(path)
    if _is_picture(path):
        return _one_picture(path)
    if not name.endswith(".pack") and open_bytes(path).read_at(0, len(MAGIC)) != MAGIC:
        raise UserError(f"{path} is not a pack, a list of files, or a tar, zip or Parquet file; or it is damaged.")
    return Pack(path)


def _one_picture(path: Path) -> Source:
    source: Source
    if isinstance(path, Url):
        source = RemoteFiles(path, path.parent, {path.name: path.describe()})
    else:
        source = Files(path, path.parent, [path.name], [None])
    source.given_one_by_one = True
    return source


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
