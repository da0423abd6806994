"""Rows of a text table, as people and spreadsheets save them."""

import csv
import gzip
import io
from pathlib import Path

from ..errors import UserError

DELIMITERS = ",;\t| "
Row = tuple[int, list[str]]  # line number, cells


def read_text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def split_rows(text: str, delimiter: str) -> list[Row]:
    """The rows that hold anything, with their cells stripped. Raises csv.Error."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells)]
