"""The one reader of tables. It finds the delimiter and the header, and sets aside the rows that hold no data."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from ...common.errors import UserError
from .account import Account, LeftOut, Mask
from .files import JSON_LINES, File, kind_of, read_text
from .rows import (
    DELIMITERS,
    PROBE_ROWS,
    WHOLE_LINE,
    Likeness,
    Rows,
    find_delimiter,
    split_delimited,
    split_json_lines,
)
from .table import Table, is_among
from .words import NO_NUMBER, NO_VALUE, NUMBER, SPREADSHEET_ERRORS, heading

HEADER = "the header"  # as a reason for leaving a row out
HEADER_ROWS = 10  # the header is among the first
FEWEST_UNDER_UNITS = 3
FOOTER_ROWS = 3
TOTALS = [
    spell(word) + ending
    for word in ("total", "totals", "grand total", "subtotal")
    for spell in (str.lower, str.upper, str.title, str.capitalize)
    for ending in ("", ":")
]
FOOTER_WORD = re.compile(r"(totals?|sum|average|mean|count)(:| \S+)?", re.IGNORECASE)
AMOUNT = re.compile(rf"(({NUMBER.pattern})( \S+)?)?")  # or nothing
UNIT = re.compile(r"[(\[].*[)\]]|-+|id|int(eger)?|str(ing)?|float|number|token|date|units?", re.IGNORECASE)
INDEX_HEADINGS = ("", "Unnamed: 0")


def table_text(path: File) -> str:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: it holds a zero byte, so it is damaged or is not UTF-8 text.")
    return text


def read_table(
    path: File,
    headings: Collection[str],
    delimiters: Sequence[str] = DELIMITERS,
    comments: str = "",
    likeness: Likeness | None = None,
) -> Table:
    """A row near the top that holds one of the `headings` is the header, and what stands above it is a title.

    A line that starts with one of the characters in `comments` is a comment. A caller that can tell some cells
    for data, such as the names of files, gives `likeness`.
    """
    text = table_text(path)
    if kind_of(path) in JSON_LINES:
        keys, rows = split_json_lines(path, text)
        return table_of(path, rows, WHOLE_LINE, keys)
    text, comment_lines = _without_comments(re.sub(r"\Asep=.", "", text), comments)
    delimiter = find_delimiter(text, delimiters, likeness)
    table = table_of(path, _without_margin(split_delimited(path, text, delimiter)), delimiter)
    if comment_lines:
        entry = LeftOut(0, "a comment", np.array(comment_lines))
        table = replace(table, account=replace(table.account, left_out=(entry,)))
    header_row = _find_header(table.rows, headings, likeness)
    if header_row is not None:
        table = _under_header(table, header_row)
        if _starts_with_units(table, likeness):
            table = table.without(np.arange(len(table)) == 0, "a row of units")
    table = table.without(_totals(table), "a row of totals")
    if '"' in text:
        table = _noting_long_rows(table)
    return table


def table_of(path: File, rows: Rows, delimiter: str, header: Sequence[str] = ()) -> Table:
    if not len(rows):
        raise UserError(f"{path} holds no data.")
    return Table(path, list(header), rows, len(header) or rows.usual_width(), Account.of(path, rows.lines), delimiter)


def _without_comments(text: str, marks: str) -> tuple[str, list[int]]:
    """Comments stand at the top, or have a space after their mark. They become empty lines, whose numbers are given."""
    if not any(mark in text for mark in marks):
        return text, []
    lines = text.split("\n")
    found = []
    # If every line starts with a mark, the marks belong to the ids, as in `#1001`.
    at_top = not all(line.startswith(tuple(marks)) for line in lines if line.strip())
    for number, line in enumerate(lines):
        is_marked = line.lstrip().startswith(tuple(marks)) and not line.startswith(tuple(SPREADSHEET_ERRORS))
        if is_marked and (at_top or line[1:2] == " "):
            found.append(number + 1)
            lines[number] = ""
        elif at_top and line.strip():
            at_top = False
    return "\n".join(lines), found


def _without_margin(rows: Rows) -> Rows:
    """Without the columns on the left that are empty, but perhaps for a title."""
    while len(rows) and not rows.take(slice(-1, None)).lists()[0][0]:
        is_empty = is_among(rows.column(0), [""])
        is_title = (rows.widths == 1) & (np.arange(len(rows)) < HEADER_ROWS)
        if not (is_empty | is_title).all():
            break
        rows = Rows(rows.cells, rows.starts + is_empty, rows.widths - is_empty, rows.lines)
    return rows


def _find_header(rows: Rows, headings: Collection[str], likeness: Likeness | None) -> int | None:
    top = rows.lists(HEADER_ROWS + PROBE_ROWS)
    width = rows.usual_width()
    first_data = next((at for at, cells in enumerate(top) if likeness and any(map(likeness, cells))), None)
    for at, cells in enumerate(top[:HEADER_ROWS]):
        if at == first_data:
            break
        known = sum(heading(cell) in headings for cell in cells)
        if known > 1:
            return at
        under_titles = width == 1 or all(sum(map(bool, above)) == 1 for above in top[:at])
        if under_titles and len(cells) >= width and (known or _looks_like_header(cells, top[at + 1 :])):
            return at
    if first_data and first_data <= HEADER_ROWS:
        return first_data - 1
    return None


def _looks_like_header(cells: list[str], below: list[list[str]]) -> bool:
    columns = list(zip(*(row for row in below if len(row) == len(cells)), strict=True))
    if not columns:
        return False
    return _are_column_numbers(cells, columns) or _head_numbers(cells, columns) or _are_twins(cells, columns)


def _is_counting(cells: list[str]) -> bool:
    """Pandas heads columns that have no names 0, 1 and so on, perhaps after an index."""
    numbers = cells[1:] if cells[0] in INDEX_HEADINGS else cells
    return numbers == [str(number) for number in range(len(numbers))]


def _are_column_numbers(cells: list[str], columns: Sequence[Sequence[str]]) -> bool:
    """`0,1` could also be data, unless it stands over an index or over words."""
    over_words = any(not any(map(NUMBER.fullmatch, column)) for column in columns)
    return len(cells) > 1 and _is_counting(cells) and (cells[0] in INDEX_HEADINGS or over_words)


def _numberness(cell: str) -> int:
    """2 for a number, 1 for a numbered id such as `u7`, and otherwise 0."""
    if NUMBER.fullmatch(cell):
        return 2
    return int(" " not in cell and bool(re.search(r"\d", cell)))


def _head_numbers(cells: list[str], columns: Sequence[Sequence[str]]) -> bool:
    """There are words over every column of numbers or of numbered ids, and there is such a column."""
    over_numbers = []
    for cell, column in zip(cells, columns, strict=True):
        usual = min((_numberness(each) for each in column if each and each not in NO_VALUE), default=0)
        if usual and cell:
            over_numbers.append(_numberness(cell) < usual and cell not in NO_VALUE | SPREADSHEET_ERRORS)
    return bool(over_numbers) and all(over_numbers)


def _are_twins(cells: list[str], columns: Sequence[Sequence[str]]) -> bool:
    """As `protein1` and `protein2` are, over ids that are not named so."""
    names = [heading(cell) for cell in cells[:2]]
    stem = os.path.commonprefix(names)  # noqa: RUF071 (of words)
    endings = [name.removeprefix(stem) for name in names]
    if len(stem) < 3 or stem.isdecimal() or endings not in (["1", "2"], ["a", "b"]):
        return False
    return not any(heading(cell).startswith(stem) for cell in columns[0])


def _under_header(table: Table, header_row: int) -> Table:
    (cells,) = table.rows.take(np.array([header_row])).lists()
    table = table.without(np.arange(len(table)) < header_row, "a title above the header")
    same = np.flatnonzero(is_among(table.rows.column(0), cells[:1]) & (table.rows.widths == len(cells)))
    for column in range(1, len(cells)):
        same = same[is_among(table.rows.take(same).column(column), [cells[column]])]
    is_header = np.zeros(len(table), bool)
    is_header[same] = True
    table = table.without(is_header, HEADER)
    index_columns = (0,) if cells[0] in INDEX_HEADINGS and len(cells) > 2 else ()
    header = [] if _is_counting(cells) else cells
    return replace(table, header=header, width=len(cells), index_columns=index_columns)


def _starts_with_units(table: Table, likeness: Likeness | None) -> bool:
    """The first row has only brackets or dashes; or has words where all others have numbers, and no cell of theirs."""
    cells, *below = table.rows.lists(PROBE_ROWS)
    if len(below) < FEWEST_UNDER_UNITS or table.width == 1 or (likeness and any(map(likeness, cells))):
        return False
    if all(UNIT.fullmatch(cell) for cell in cells if cell):
        return True
    if any(len(cell.split()) > 2 for cell in cells):
        return False
    columns = list(zip(*(row[: len(cells)] for row in below if len(row) >= len(cells)), strict=True))
    if not columns or not _head_numbers(cells, columns):
        return False
    rest = table.rows.take(slice(1, None))
    return not any(is_among(rest.column(column), [cell]).any() for column, cell in enumerate(cells) if cell)


def _totals(table: Table) -> Mask:
    """Rows that start with a word such as `Total`, and otherwise hold only amounts.

    At the foot of the table more words count, and so does any word in a column of numbers.
    """
    found = is_among(table.rows.column(0), TOTALS)
    body = table.rows.take(slice(-FOOTER_ROWS)).lists(PROBE_ROWS)
    under_numbers = len(body) >= FEWEST_UNDER_UNITS and all(NUMBER.fullmatch(cells[0]) for cells in body)
    footer = table.rows.take(slice(max(len(table) - FOOTER_ROWS, 1), None)).lists()
    for row, (first, *_) in enumerate(footer, len(table) - len(footer)):
        is_word = first.rstrip(":").replace(" ", "").isalpha() and first not in NO_VALUE | NO_NUMBER
        is_last = row == len(table) - 1
        found[row] |= bool(FOOTER_WORD.fullmatch(first)) or (is_last and under_numbers and is_word)
    candidates = table.rows.take(found).lists()
    found[found] = [table.width > 1 and all(map(AMOUNT.fullmatch, cells[1:])) for cells in candidates]
    return found


def _noting_long_rows(table: Table) -> Table:
    """Two stray quotes join the lines between them, which cannot be told from a cell of several lines."""
    rows = table.rows
    breaks = np.append(0, pc.count_substring(rows.cells, "\n").to_numpy().cumsum())
    lines = rows.lines[breaks[rows.starts + rows.widths] > breaks[rows.starts]]
    if not len(lines):
        return table
    return table.noting(f"{len(lines):,} row(s) have a quoted cell of several lines, the first on line {lines[0]}")
