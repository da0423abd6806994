"""From text to rows of cells. The cells stay in one Arrow array, so millions of rows need no Python objects."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.errors import UserError
from .account import Mask, Numbers
from .files import File

WHOLE_LINE = "\0"  # as a delimiter, since no text holds it
DELIMITERS = ("\t", "::", ";", ",", "|", " ")  # between equally good ones, the first is taken
PROBE_CHARACTERS = 50_000
PROBE_ROWS = 200
ROWS_AT_ONCE = 4096
TEXT = pa.large_string()
Likeness = Callable[[str], int]  # how surely a cell is data; 0 if nothing shows it

csv.field_size_limit(2**31 - 1)


@dataclass(frozen=True)
class Rows:
    """Only rows that hold anything. Cells are stripped, and a row ends with its last filled cell."""

    cells: pa.Array
    starts: Numbers
    widths: Numbers
    lines: Numbers  # on which they begin
    _columns: dict[int, pa.Array] = field(default_factory=dict, init=False)

    @classmethod
    def from_lists(cls, lists: pa.Array, lines: Numbers) -> Self:
        cells = pc.utf8_trim_whitespace(lists.flatten())
        is_empty = as_mask(pc.equal(cells, ""))
        offsets = lists.offsets.to_numpy()
        starts = offsets[:-1].astype(np.int64)
        widths = offsets[1:] - starts
        padded = np.flatnonzero(widths)
        while len(padded):
            padded = padded[is_empty[starts[padded] + widths[padded] - 1]]
            widths[padded] -= 1
            padded = padded[widths[padded] > 0]
        return cls(cells, starts, widths, lines).take(widths > 0)

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: Mask | Numbers | slice) -> Self:
        return type(self)(self.cells, self.starts[rows], self.widths[rows], self.lines[rows])

    def after(self, columns: int) -> Self:
        """Without their first columns."""
        return type(self)(self.cells, self.starts + columns, np.maximum(self.widths - columns, 0), self.lines)

    def column(self, column: int) -> pa.Array:
        """A row that is too short gives an empty cell."""
        if column not in self._columns:
            places = pa.array(self.starts + column, mask=self.widths <= column)
            self._columns[column] = self.cells.take(places).fill_null("")
        return self._columns[column]

    def flat(self) -> pa.Array:
        """Every cell, row by row."""
        earlier = self.widths.cumsum() - self.widths
        return self.cells.take(np.arange(self.widths.sum()) + (self.starts - earlier).repeat(self.widths))

    def lists(self, most: int | None = None) -> list[list[str]]:
        rows = self.take(slice(most))
        cells = iter(rows.flat().to_pylist())
        return [list(islice(cells, width)) for width in rows.widths.tolist()]

    def usual_width(self) -> int:
        """The commonest at the top; of equally common ones, the greatest."""
        counts = Counter(self.widths[:PROBE_ROWS].tolist())
        return max(counts, key=lambda width: (counts[width], width), default=0)


def as_mask(flags: pa.Array) -> Mask:
    return flags.to_numpy(zero_copy_only=False)


def split_plainly(text: str, delimiter: str, most_cells: int | None = None) -> Rows:
    """Quotes are characters like any other."""
    lists = _split_lines(text, delimiter, most_cells and most_cells - 1)
    return Rows.from_lists(lists, np.arange(1, len(lists) + 1))


def _split_lines(text: str, delimiter: str, most_splits: int | None = None) -> pa.Array:
    lines = pc.split_pattern(pa.array([text], TEXT), "\n").flatten()
    if delimiter == " ":
        return pc.ascii_split_whitespace(pc.utf8_trim_whitespace(lines), max_splits=most_splits)
    return pc.split_pattern(lines, delimiter, max_splits=most_splits)


def _split_simply_quoted(text: str, delimiter: str) -> Rows | None:
    """The quick way for large files in which quotes only ever wrap a whole plain cell, as R writes its ids."""
    lists = _split_lines(text, delimiter)
    cells = lists.flatten()
    is_wrapped = as_mask(pc.starts_with(cells, '"')) & as_mask(pc.ends_with(cells, '"'))
    if (is_wrapped & (pc.binary_length(cells).to_numpy() == 1)).any() or 2 * is_wrapped.sum() != text.count('"'):
        return None
    unwrapped = pa.ListArray.from_arrays(lists.offsets, pc.ascii_trim(cells, '"'))
    return Rows.from_lists(unwrapped, np.arange(1, len(lists) + 1))


def _split_quoted(text: str, delimiter: str, strict: bool) -> Rows:
    """Python's parser, since Arrow's lets an unclosed quote swallow the rows below it, and counts no lines."""
    simple = _split_simply_quoted(text, delimiter)
    if simple is not None:
        return simple
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    lines = [1]

    def records() -> Iterator[list[str]]:
        for record in reader:
            lines.append(reader.line_num + 1)
            yield record

    remaining = records()
    try:
        blocks = iter(lambda: list(islice(remaining, ROWS_AT_ONCE)), [])
        parts = [pa.array(block, pa.large_list(TEXT)) for block in blocks]
    except csv.Error as error:
        raise csv.Error(f"line {lines[-1]}: its quotes do not pair up ({error})") from error
    return Rows.from_lists(pa.concat_arrays(parts), np.array(lines[:-1]))


def _split(text: str, delimiter: str, strict: bool) -> Rows:
    if '"' in text and len(delimiter) == 1:
        return _split_quoted(text, delimiter, strict)
    return split_plainly(text, delimiter)


def find_delimiter(text: str, delimiters: Sequence[str], likeness: Likeness | None = None) -> str:
    """The one that gives the most cells that look like data; then the one that splits the first rows most evenly."""
    probe = text[:PROBE_CHARACTERS]

    def fitness(delimiter: str) -> tuple[int, bool, float]:
        rows = _split(probe, delimiter, strict=False).take(slice(PROBE_ROWS))
        recognised = sum(max(map(likeness, cells)) for cells in rows.lists()) if likeness else 0
        if delimiter == WHOLE_LINE:
            return recognised, True, -1
        is_split = rows.widths > 1
        regular = is_split & (rows.widths == rows.usual_width())
        # Ids may hold spaces, so a space counts only where nothing else splits the rows.
        evenness = 0 if delimiter == " " else regular.sum() / max(len(rows), 1)
        return recognised, 2 * int(is_split.sum()) > len(rows), evenness

    return max([*delimiters, WHOLE_LINE], key=fitness)


def split_delimited(path: File, text: str, delimiter: str) -> Rows:
    if delimiter not in (WHOLE_LINE, "\t"):
        try:
            return _split(text, delimiter, strict=True)
        except csv.Error as error:
            raise UserError(f"{path}, {error}.") from error
    if '"' in text:
        # Spreadsheets quote such files, and most other tools do not. A stray quote would swallow the lines below it.
        with suppress(csv.Error):
            rows = _split_quoted(text, delimiter, strict=True)
            swallowed = pc.and_(pc.match_substring(rows.cells, "\n"), pc.match_substring(rows.cells, "\t"))
            if not as_mask(swallowed).any():
                return rows
    return split_plainly(text, delimiter)


def split_json_lines(path: File, text: str) -> tuple[list[str], Rows]:
    """The keys, and a row for each line. The rows hold their line's number first, so that none is empty."""
    keys: dict[str, None] = {}
    records = []
    lines = []
    for line, source in enumerate(text.split("\n"), 1):
        if source.strip():
            record = _json_record(source, f"{path}, line {line}")
            keys |= dict.fromkeys(record)
            values = (record.get(key) for key in keys)
            records.append(
                [str(line), *(str(value) if isinstance(value, str | int | float) else "" for value in values)]
            )
            lines.append(line)
    rows = Rows.from_lists(pa.array(records, pa.large_list(TEXT)), np.array(lines, np.int64))
    return list(keys), rows.after(1)


def _json_record(source: str, place: str) -> dict[str, object]:
    try:
        value = json.loads(source)
        if "\\ud" in source.lower():
            json.dumps(value, ensure_ascii=False).encode()  # refuses half of a character
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: it is not a whole JSON value, as JSON Lines needs.") from error
    if not isinstance(value, dict | str):
        raise UserError(f"{place}: it must be a JSON object or string.")
    return value if isinstance(value, dict) else {"text": value}
