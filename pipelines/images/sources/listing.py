"""A text or CSV file that lists images, with or without labels."""

import csv
import os
from pathlib import Path

from ....common.errors import UserError
from ...tables import DELIMITERS, LABEL_HEADINGS, WHOLE_LINE, Row, heading, one_spelling, read_text, split_rows
from .base import is_image_name
from .folder import Files

PROBE_CHARACTERS = 20_000


def open_listing(path: Path, label_column: str | None = None) -> Files:
    text = read_text(path)
    try:
        delimiter, column = _find_paths(path, text)
        rows = split_rows(text, delimiter)
    except csv.Error as error:
        raise UserError(f"{path} is not a readable table: {error}.") from error

    first = next(at for at, (_, cells) in enumerate(rows) if is_image_name(_cell(cells, column)))
    above = [cells for _, cells in rows[:first] if _cell(cells, column)]  # titles, then perhaps a header
    header = above[-1] if above else []
    rows = [(line, cells) for line, cells in rows[first:] if cells != header]
    for line, cells in rows:
        if not is_image_name(_cell(cells, column)):
            raise UserError(f"{path}, line {line}: {_cell(cells, column)!r} is not the name of an image file.")

    labels = _find_labels(path, [cell.lower() for cell in header], rows, column, label_column)
    names = [_portable(cells[column]) for _, cells in rows]
    return Files(
        path,
        path.parent,
        names,
        [None] * len(rows) if labels is None else one_spelling([_cell(cells, labels) for _, cells in rows]),
    )


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _portable(name: str) -> str:
    return name.replace("\\", "/")


def _find_paths(path: Path, text: str) -> tuple[str, int]:
    """The separator and column under which the first rows name the most files that exist."""
    found: dict[tuple[str, int], int] = {}
    example = None
    for delimiter in WHOLE_LINE + DELIMITERS:
        for _, cells in split_rows(text[:PROBE_CHARACTERS], delimiter):
            for column, cell in enumerate(cells):
                if is_image_name(cell):
                    example = example or cell
                    exists = os.path.exists(path.parent / _portable(cell))  # noqa: PTH110 (never raises)
                    found[delimiter, column] = found.get((delimiter, column), 0) + exists
    if not found:
        raise UserError(f"{path} names no image files. Give a folder, a pack, or a list with one image a line.")
    if not any(found.values()):
        raise UserError(f"The files in {path}, such as {example!r}, do not exist. Paths start at the list's folder.")
    # A space also follows other separators, so it has to do strictly better than they do.
    return max(found, key=lambda choice: found[choice])


def _find_labels(path: Path, header: list[str], rows: list[Row], paths: int, chosen: str | None) -> int | None:
    if chosen is not None:
        if chosen.lower() not in header:
            raise UserError(f"{path} has no column {chosen!r}. Its header is: {', '.join(header) or 'missing'}.")
        return header.index(chosen.lower())
    named = [column for column, cell in enumerate(header) if heading(cell) in LABEL_HEADINGS and column != paths]
    filled = {column for _, cells in rows for column, cell in enumerate(cells) if cell} - {paths}
    # A column that never repeats a value numbers the rows; it is no label.
    repeating = [
        column for column in sorted(filled) if len({_cell(cells, column).casefold() for _, cells in rows}) < len(rows)
    ]
    candidates = named or repeating
    if len(candidates) > 1:
        raise UserError(
            f"{path} has {len(candidates)} columns that could hold the labels. "
            "Head only one of them 'label', or name it with `viewmill pack --label-column`."
        )
    return candidates[0] if candidates else None
