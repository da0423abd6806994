"""A table that has been read: its columns as text, ids, labels or numbers, each checked row by row."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...common.errors import UserError
from .account import Account, Mask
from .files import File, unescaped
from .names import Names
from .rows import TEXT, Rows, as_mask
from .words import NO_NUMBER, NO_VALUE, NUMBER, SPREADSHEET_ERRORS, heading, one_spelling, without_point

SAMPLED_ROWS = 500
ID_IN_EXPONENT_FORM = re.compile(r"\d([.,]\d+)?E\+\d\d")
COUNTRY_CODE = re.compile("[A-Z]{2}")


@dataclass(frozen=True)
class Table:
    path: File
    header: list[str]  # as written; empty if there is none
    rows: Rows
    width: int
    account: Account  # its samples are the rows
    delimiter: str
    index_columns: tuple[int, ...] = ()  # those in which pandas has numbered the rows

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def columns(self) -> list[int]:
        """Those that may hold data."""
        return [column for column in range(self.width) if column not in self.index_columns]

    def named(self, headings: Collection[str]) -> list[int]:
        return [column for column, cell in enumerate(self.header) if heading(cell) in headings]

    def name(self, column: int) -> str:
        """As `--columns` would name it."""
        written = self.header[column] if column < len(self.header) else ""
        return written or str(column + 1)

    def find(self, name: str) -> int | None:
        """A column by its heading, or by its number, counted from 1."""
        named = self.named([heading(name)])
        if named:
            return named[0]
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        return None

    def chosen(self, names: Sequence[str]) -> list[int]:
        columns: list[int] = []
        for name in names:
            column = self.find(name)
            if column is None:
                header = ", ".join(self.header) or "missing"
                raise UserError(f"{self.path} has no column {name!r}. Its header is: {header}.")
            if column in columns:
                raise UserError(f"The column {name!r} of {self.path} is named twice.")
            columns.append(column)
        return columns

    def sample(self, column: int) -> list[str]:
        """Some filled cells from all over a column, by which to judge what it holds."""
        rows = self.rows.take(slice(None, None, max(len(self) // SAMPLED_ROWS, 1)))
        return [cell for cell in rows.column(column).to_pylist() if cell]

    def count_distinct(self, column: int) -> int:
        return len(self.rows.column(column).unique())

    def without(self, dropped: Mask, reason: str) -> Self:
        if not dropped.any():
            return self
        if dropped.all():
            raise UserError(f"{self.path} holds no data. Its remaining rows were left out: {reason}.")
        return replace(self, rows=self.rows.take(~dropped), account=self.account.without(dropped, reason))

    def noting(self, note: str) -> Self:
        return replace(self, account=self.account.noting(note))

    def fault(self, row: int, message: str) -> UserError:
        return UserError(f"{self.path}, line {self.rows.lines[row]}: {message}.")

    def refuse(self, faulty: Mask, message: str) -> None:
        if faulty.any():
            raise self.fault(int(faulty.argmax()), message)

    def require_width(self) -> None:
        """A cell beyond the table's width shows that the row's cells have shifted."""
        wide = self.rows.widths > self.width
        self.refuse(wide, f"it has {self.rows.widths[wide.argmax()]} cells, but the table has {self.width} column(s)")

    def _filled(self, column: int, what: str) -> pa.Array:
        self.require_width()
        cells = self.rows.column(column)
        self.refuse(is_among(cells, ["", *SPREADSHEET_ERRORS]), f"the {what} is missing")
        return cells

    def texts(self, column: int, what: str) -> list[str]:
        """Every row must have `what` there."""
        return [unescaped(cell) for cell in self._filled(column, what).to_pylist()]

    def with_values(self, column: int, what: str) -> Self:
        """Without the rows that say, as `NaN` does, that they have no `what`."""
        cells = self.rows.column(column)
        sample = [cell for cell in self.sample(column) if cell not in NO_VALUE | NO_NUMBER]

        def mostly(pattern: re.Pattern[str]) -> bool:
            return 2 * sum(bool(pattern.fullmatch(cell)) for cell in sample) > len(sample)

        marks = set(NO_VALUE)
        if mostly(NUMBER):
            marks |= NO_NUMBER
        elif mostly(COUNTRY_CODE):
            marks.remove("NA")  # Namibia
        elif what == "label":
            marks.remove("None")  # as in None, Mild and Severe
        missing = is_among(cells, marks)
        return self.without(missing, f"the {what} is {cells[int(missing.argmax())].as_py()} or the like")

    def labels(self, column: int) -> list[str]:
        names = self.ids(column, "label", as_written=False)
        return one_spelling([without_point(label) for label in names.tolist()])

    def ids(self, column: int, what: str, as_written: bool = True) -> Names:
        """Any strings that fit on a line. With `as_written`, none may show that a tool has taken it for a number."""
        names = Names.from_arrow(self._filled(column, what))
        spellings = _plain_spellings(names.distinct)
        if spellings != names.distinct:
            names = Names.of(spellings).at(names.codes)
        broken = [code for code, name in enumerate(names.distinct) if "\n" in name]
        self.refuse(np.isin(names.codes, broken), f"a quote runs on past the {what}")
        if as_written:
            self.refuse_rewritten(names, what)
        return names

    def refuse_rewritten(self, names: Names, what: str) -> None:
        """`names` has an id for each row, or several runs of them."""
        known = set(names.distinct)
        for code, name in enumerate(names.distinct):
            if name.isalnum():
                continue
            whole = without_point(name)
            if ID_IN_EXPONENT_FORM.fullmatch(name) or (whole != name and whole in known):
                row = int((names.codes == code).argmax()) % len(self)
                raise self.fault(row, f"the {what} {name!r} has been written as a number. Save the ids as text")

    def numbers_or_nan(self, column: int) -> NDArray[np.float64]:
        encoded = self.rows.column(column).dictionary_encode()
        cells = encoded.dictionary
        numbers = pc.if_else(pc.match_substring_regex(cells, f"^{NUMBER.pattern}$"), cells, "nan")
        return pc.replace_substring(numbers, ",", ".").cast(pa.float64()).take(encoded.indices).to_numpy()

    def numbers(self, column: int, what: str) -> NDArray[np.float64]:
        cells = self._filled(column, what)
        numbers = self.numbers_or_nan(column)
        faulty = ~np.isfinite(numbers)
        self.refuse(faulty, f"the {what}, {cells[int(faulty.argmax())].as_py()[:40]!r}, is not a number")
        return numbers


def _plain_spellings(names: list[str]) -> list[str]:
    """Without a spreadsheet's apostrophe. A name whose accents are stored in two ways gets one of them."""
    if "".join(names).isascii():
        return list(map(unescaped, names))
    known = set(names)
    composed = (normalize("NFC", name) for name in names)
    return [unescaped(other if other in known else name) for name, other in zip(names, composed, strict=True)]


def is_among(cells: pa.Array, words: Collection[str]) -> Mask:
    return as_mask(pc.is_in(cells, pa.array(list(words), TEXT)))
