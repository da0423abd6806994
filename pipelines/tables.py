"""Text tables, read as people and spreadsheets save them, and written so that a spreadsheet shows them as text."""

import csv
import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any, TextIO
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from ..common.errors import UserError
from ..common.files import replacing

DELIMITERS = "\t;,| "  # between equally good ones, the first is taken
WHOLE_LINE = "\0"
JSON_LINES = (".jsonl", ".ndjson", ".json")
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "sentiment")
PROBE_CHARACTERS, HEADER_ROWS = 50_000, 10
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
ESCAPED_STARTS = tuple(f"'{start}" for start in FORMULA_STARTS)
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
MEASURE_HEADINGS = ("rating", "score", "weight", "count", "time", "timestamp", "date", "price", "quantity")
SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}
ID_AS_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d\d|(?P<whole>\d+)\.0+")
Row = tuple[int, list[str]]  # line number, cells

csv.field_size_limit(2**31 - 1)


def read_text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def kind_of(path: Path) -> str:
    """The suffix, looking through `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def split_rows(text: str, delimiter: str, **dialect: Any) -> list[Row]:
    """The rows that hold anything, with their cells stripped. Raises csv.Error, which names the line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    rows, line = [], 1
    try:
        for raw in reader:
            if any(cells := list(map(str.strip, raw))):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: its quotes do not pair up ({error})") from error
    return rows


def heading(cell: str) -> str:
    """`User ID` and `user_id` are one heading."""
    return re.sub(r"[\W_]", "", normalize("NFKC", cell).casefold())


def one_spelling(labels: Sequence[str]) -> list[str]:
    """`Cat` and `cat` are one class, under its commonest spelling. Single letters keep their case."""
    keys = {label: normalize("NFKC", label).casefold() if len(label) > 1 else label for label in set(labels)}
    spellings = {keys[label]: label for label, _ in reversed(Counter(labels).most_common())}
    return [spellings[keys[label]] for label in labels]


def sorted_names(names: Iterable[str]) -> list[str]:
    """The distinct ones. Shorter come first, which puts whole numbers in order."""
    return sorted(sorted(set(names)), key=len)


def numbered(cells: Sequence[str], names: Sequence[str]) -> NDArray[np.int64]:
    """Each cell's place among the names, or −1."""
    numbers = {name: number for number, name in enumerate(names)}
    return np.fromiter(map(numbers.get, cells, repeat(-1)), np.int64, len(cells))


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # as written; empty if there is none
    rows: list[Row]  # without the empty cells at their ends

    @property
    def width(self) -> int:
        return len(self.header) or _usual_width(self.rows)

    @property
    def is_ragged(self) -> bool:
        return not self.header and sum(len(cells) == self.width for _, cells in self.rows[:200]) < 0.6 * min(
            len(self.rows), 200
        )

    def named(self, headings: Collection[str]) -> list[int]:
        return [column for column, cell in enumerate(self.header) if heading(cell) in headings]

    def chosen(self, names: Sequence[str]) -> list[int]:
        """Columns by their headings, or by their numbers, counted from 1."""
        found = [self.named([heading(name)]) or ([int(name) - 1] if name.isdecimal() else [-1]) for name in names]
        for name, (column, *_) in zip(names, found, strict=True):
            if not 0 <= column < self.width:
                header = ", ".join(self.header) or "missing"
                raise UserError(f"{self.path} has no column {name!r}. Its header is: {header}.")
        return [columns[0] for columns in found]

    def pair(self, first: Collection[str], second: Collection[str], example: str) -> list[int]:
        """Two columns, by these headings. Where that leaves no doubt, a missing one is the other, or the first two."""
        found = [self.named(first)[:1], self.named(second)[:1]]
        if self.width < 2:
            raise UserError(f"{self.path} has only one column, and needs two: {example}.")
        if not all(found) and self.header and (self.width > 2 or self.named(MEASURE_HEADINGS)):
            raise UserError(f"It is not clear which two columns of {self.path} to take. Head them {example}.")
        return found[0] + found[1] if all(found) else [1, 0] if found in ([[1], []], [[], [0]]) else [0, 1]

    def sample(self, column: int) -> list[str]:
        """Some filled cells from all over a column, by which to judge what it holds."""
        rows = self.rows[:: max(len(self.rows) // 500, 1)]
        return [cells[column] for _, cells in rows if column < len(cells) and cells[column]]

    def column(self, column: int, what: str) -> list[str]:
        """Every row must have `what` there, and no cell beyond the table's width."""
        width = self.width
        for line, cells in self.rows:
            if len(cells) > width:
                raise self.fault(line, f"it has {len(cells)} cells, but the table has {width} column(s)")
            if len(cells) <= column or not cells[column] or cells[column] in SPREADSHEET_ERRORS:
                raise self.fault(line, f"the {what} is missing")
        return [_unescaped(cells[column]) for _, cells in self.rows]

    def ids(self, what: str, *columns: int) -> list[list[str]]:
        """Any strings, except those that show that a tool has taken the ids for numbers."""
        found = [self.column(column, what) for column in columns]
        names = set().union(*found)
        for match in filter(None, map(ID_AS_NUMBER.fullmatch, sorted(name for name in names if not name.isalnum()))):
            if match["whole"] is None or match["whole"] in names:
                line = next(line for line, cells in self.rows if match[0] in cells)
                raise self.fault(line, f"the {what} {match[0]!r} has been written as a number. Save the ids as text")
        return found

    def numbers(self, column: int, what: str) -> list[float]:
        cells = self.column(column, what)
        for (line, _), cell in zip(self.rows, cells, strict=True):
            if not NUMBER.fullmatch(cell):
                raise self.fault(line, f"the {what}, {cell[:40]!r}, is not a number")
        return [float(cell.replace(",", ".")) for cell in cells]

    def fault(self, line: int, message: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {message}.")


def read_table(path: Path, headings: Collection[str], delimiters: str = DELIMITERS, comments: str = "") -> Table:
    """A row near the top that holds one of the `headings` is the header, and what stands above it is a title."""
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    if comments:  # at the top, or further down if a space follows the mark
        text = re.sub(
            rf"\A(\s*[{comments}].*)+|^[{comments}] .*", lambda match: "\n" * match[0].count("\n"), text, flags=re.M
        )
    if kind_of(path) in JSON_LINES:
        header, rows = _json_rows(path, text)
    else:
        header, rows = _split_header(_trimmed(_delimited_rows(path, text, delimiters)), headings)
    if not rows:
        raise UserError(f"{path} holds no data.")
    return Table(path, header, rows)


def _usual_width(rows: list[Row]) -> int:
    return max(Counter(len(cells) for _, cells in rows[:200]).items(), key=lambda pair: pair[::-1], default=(0, 0))[0]


def _delimited_rows(path: Path, text: str, delimiters: str) -> list[Row]:
    def fitness(delimiter: str) -> tuple[bool, float]:
        rows = split_rows(text[:PROBE_CHARACTERS], delimiter)[:200]
        split, width = sum(len(cells) > 1 for _, cells in rows), _usual_width(rows)
        # Ids may hold spaces, so a space counts only where nothing else splits the rows.
        regular = 0 if delimiter == " " else sum(len(cells) == width > 1 for _, cells in rows) / max(len(rows), 1)
        return 2 * split > len(rows), regular

    text = re.sub(r"\Asep=.", "", text)
    delimiter = max(delimiters, key=fitness)
    delimiter = delimiter if fitness(delimiter)[0] else WHOLE_LINE
    if delimiter not in (WHOLE_LINE, "\t"):
        try:
            return split_rows(text, delimiter, strict=True)
        except csv.Error as error:
            raise UserError(f"{path}, {error}.") from error
    # Spreadsheets quote such files, and most other tools do not. A stray quote would swallow the lines below it.
    with suppress(csv.Error):
        rows = split_rows(text, delimiter, strict=True)
        if not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells):
            return rows
    return split_rows(text, delimiter, quoting=csv.QUOTE_NONE)


def _trimmed(rows: list[Row]) -> list[Row]:
    """Without empty columns on the left, or empty cells at the end of a row."""
    margin = min((next(at for at, cell in enumerate(cells) if cell) for _, cells in rows[-200:]), default=0)
    for _, cells in rows:
        if margin and not any(cells[:margin]):
            del cells[:margin]
        while not cells[-1]:
            cells.pop()
    return rows


def _split_header(rows: list[Row], headings: Collection[str]) -> tuple[list[str], list[Row]]:
    width = _usual_width(rows)
    for at, (_, cells) in enumerate(rows[:HEADER_ROWS]):
        known = sum(heading(cell) in headings for cell in cells)
        under_titles = width == 1 or all(sum(map(bool, above)) == 1 for _, above in rows[:at])
        if known > 1 or (under_titles and len(cells) >= width and (known or _heads_numbers(cells, rows[at + 1 :]))):
            return cells, [row for row in rows[at + 1 :] if row[1] != cells]
    return [], rows


def _heads_numbers(cells: list[str], below: list[Row]) -> bool:
    """It has words over every column of numbers or of numbered ids, and there is such a column."""

    def numberness(cell: str) -> int:
        return 2 if NUMBER.fullmatch(cell) else " " not in cell and bool(re.search(r"\d", cell))

    columns = zip(*(row for _, row in below[:200] if len(row) == len(cells)), strict=True)
    kinds = [(numberness(cell), min(map(numberness, column))) for cell, column in zip(cells, columns, strict=False)]
    return any(usual for _, usual in kinds) and all(own < usual for own, usual in kinds if usual)


def _json_rows(path: Path, text: str) -> tuple[list[str], list[Row]]:
    columns: dict[str, None] = {}
    rows = []
    for line, source in enumerate(text.split("\n"), 1):
        if source.strip():
            try:
                value = json.loads(source)
                if "\\ud" in source.lower():
                    json.dumps(value, ensure_ascii=False).encode()  # refuses half of a character
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {line}: it is not a whole JSON value, as JSON Lines needs.") from error
            if not isinstance(value, dict | str):
                raise UserError(f"{path}, line {line}: it must be a JSON object or string.")
            record = value if isinstance(value, dict) else {"text": value}
            columns |= dict.fromkeys(record)
            cells = (record.get(key) for key in columns)
            rows.append((line, [str(cell).strip() if isinstance(cell, str | int | float) else "" for cell in cells]))
    return list(columns), rows


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith(ESCAPED_STARTS) else cell


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with replacing(path) as partial, opener(partial, "wt", newline="", encoding="utf-8") as file:
        yield file


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], headed: bool = True) -> None:
    """JSON Lines, TSV or CSV, by the suffix. In the last two, an apostrophe keeps text from becoming a formula."""

    def escaped(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.startswith(FORMULA_STARTS) and not NUMBER.fullmatch(cell)
        return f"'{cell}" if risky else cell

    with writing(path) as file:
        if kind_of(path) in JSON_LINES:
            file.writelines(json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
        else:
            writer = csv.writer(file, delimiter="," if kind_of(path) == ".csv" else "\t", lineterminator="\n")
            writer.writerows(map(escaped, row) for part in ([header] * headed, rows) for row in part)
