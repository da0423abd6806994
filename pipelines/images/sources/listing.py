"""A table that lists images, with or without labels."""

import os
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np

from ....common.errors import UserError
from ...tables.files import unescaped
from ...tables.reading import HEADER, read_table
from ...tables.rows import Likeness
from ...tables.table import Table
from ...tables.words import LABEL_HEADINGS, heading, one_spelling
from .base import is_image_name
from .folder import Files, walk

FILE_HEADINGS = ("filename", "file", "path", "filepath", "image", "imageid", "imagename", "imagepath", "img", "id")
HEADINGS = (*FILE_HEADINGS, *LABEL_HEADINGS)
CAPTION_HEADINGS = ("text", "caption", "prompt", "description")
BOX_COLUMNS = 4  # after the name and the class, in Tiny ImageNet's val_annotations.txt
NAMED = 1  # the likeness of a cell that is only named as an image is
FOUND = 2  # and of one whose file exists


def open_listing(path: Path, label_column: str | None = None) -> Files:
    """Paths start at the list's folder. If none leads to a file, they are the names or ids of files below it."""

    @cache
    def likeness(cell: str) -> int:
        if not is_image_name(cell):
            return 0
        return FOUND if os.path.exists(path.parent / _portable(cell)) else NAMED  # noqa: PTH110 (never raises)

    table = _read(path, label_column, likeness)
    column = _find_files(table, likeness)
    if column is None:
        table, column, names = _search_folder(path, label_column, likeness)
    else:
        names = _image_names(table, column)
    candidates = _label_columns(table, column, label_column)
    if len(candidates) > 1:
        raise UserError(
            f"{path} has {len(candidates)} columns that could hold the labels. "
            "Head only one of them 'label', or name it with `viewmill pack --label-column`."
        )
    labels = _labels(table, candidates[0]) if candidates else [None] * len(names)
    files = Files(path, path.parent, names, labels)
    # A header without a known heading may be a damaged first row, so it is reported too.
    has_plain_header = bool(table.named(HEADINGS)) and table.account.count(HEADER) == 1
    for entry in table.account.left_out:
        if entry.reason != HEADER or not has_plain_header:
            files.leave_out(entry.reason, [f"{path.name}, line {line}" for line in entry.lines.tolist()])
    return files


def read_folder_labels(path: Path, label_column: str | None = None, guess: bool = True) -> dict[str, str | None]:
    """From a table that a folder keeps about its images, each name's label. Empty if no column clearly holds labels.

    Without `guess`, only a heading can show that a column does.
    """

    def likeness(cell: str) -> int:
        return FOUND if is_image_name(cell) else 0

    table = _read(path, label_column, likeness)
    column = _find_files(table, likeness)
    if column is None:
        return {}
    candidates = _label_columns(table, column, label_column, guess)
    if len(candidates) != 1:
        return {}
    return dict(zip(_image_names(table, column), _labels(table, candidates[0]), strict=True))


def _read(path: Path, label_column: str | None, likeness: Likeness) -> Table:
    headings = (*HEADINGS, heading(label_column)) if label_column else HEADINGS
    table = read_table(path, headings, likeness=likeness)
    # Without a header, the rows that have a label may be few.
    return table if table.header else replace(table, width=int(table.rows.widths.max()))


def _portable(name: str) -> str:
    return unescaped(name).replace("\\", "/")


def _find_files(table: Table, likeness: Likeness) -> int | None:
    """The column that names the most files that exist. Of equals, one that is headed so, or else the first."""
    named = table.named(FILE_HEADINGS)
    counts = {column: sum(likeness(cell) == FOUND for cell in set(table.sample(column))) for column in table.columns}
    best = max(counts, key=lambda column: (counts[column], column in named), default=None)
    return best if best is not None and counts[best] else None


def _image_names(table: Table, column: int) -> list[str]:
    names = [_portable(cell) for cell in table.rows.column(column).to_pylist()]
    for row, name in enumerate(names):
        if "\n" in name or (name.startswith('"') and name.count('"') == 1):
            raise table.fault(row, "its quotes do not pair up")
        if not is_image_name(name):
            raise table.fault(row, f"{name[:80]!r} is not the name of an image file")
    return names


def _search_folder(path: Path, label_column: str | None, as_path: Likeness) -> tuple[Table, int, list[str]]:
    """For lists like Kaggle's, which leave out the images' folder or their suffix."""
    files = defaultdict(list)
    for name in walk(str(path.parent), is_image_name):
        file = PurePosixPath(name)
        for key in {file.name, file.stem, name.removesuffix(file.suffix)}:
            files[key].append(name)

    def likeness(cell: str) -> int:
        return FOUND if _portable(cell) in files else as_path(cell)

    table = _read(path, label_column, likeness)
    column = _find_files(table, likeness)
    if column is None:
        examples = [cell for cells in table.rows.lists(10) for cell in cells if is_image_name(cell)]
        if not examples:
            raise UserError(f"{path} names no image files. Give a folder, a pack, or a list with one image a line.")
        raise UserError(
            f"The files in {path}, such as {examples[0]!r}, do not exist. Paths start at the list's folder."
        )
    matches = [files.get(_portable(cell), []) for cell in table.ids(column, "image", as_written=False).tolist()]
    table = table.without(np.array([not found for found in matches]), "no image file has that name")
    return table, column, _one_file_each(table, [found for found in matches if found], path)


def _one_file_each(table: Table, matches: list[list[str]], path: Path) -> list[str]:
    """Of files with one name, that in the list's own folder, in a folder named as the list is, or in `images`."""
    list_name = path.name.lower().partition(".")[0]

    @cache
    def preference(folder: str) -> tuple[bool, bool, bool]:
        words = folder.lower().replace("/", "_").replace("-", "_").split("_")
        return not folder, any(word in list_name.replace("-", "_").split("_") for word in words), "images" in words

    names = []
    for row, found in enumerate(matches):
        ranks = [preference(name.rpartition("/")[0]) for name in found]
        best = [name for name, rank in zip(found, ranks, strict=True) if rank == max(ranks)]
        if len(best) > 1:
            raise table.fault(row, f"it could mean {best[0]} or {best[1]}. List the files' paths")
        names.append(best[0])
    return names


def _label_columns(table: Table, files: int, chosen: str | None, guess: bool = True) -> list[int]:
    if chosen is not None:
        return table.chosen([chosen])
    others = [column for column in table.columns if column != files and column not in table.named(CAPTION_HEADINGS)]
    named = [column for column in table.named(LABEL_HEADINGS) if column in others]
    if named or not guess:
        return named
    if not table.header and len(others) == 1 + BOX_COLUMNS and _are_boxes(table, others[1:]):
        return others[:1]
    return [column for column in others if _repeats(table, column)]


def _are_boxes(table: Table, columns: list[int]) -> bool:
    return all(cell.isdecimal() for column in columns for cell in table.sample(column))


def _repeats(table: Table, column: int) -> bool:
    """A column that never repeats a value numbers the rows; it is no label."""
    values = {cell.casefold() for cell in table.rows.column(column).to_pylist()}
    return any(values) and len(values) < len(table)


def _labels(table: Table, column: int) -> list[str | None]:
    table.require_width()
    labels = [unescaped(cell) for cell in table.rows.column(column).to_pylist()]
    table.refuse(np.array(["\n" in label for label in labels]), "its quotes do not pair up")
    return list(one_spelling(labels))
