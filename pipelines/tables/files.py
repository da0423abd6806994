"""Text from a file, and the one writer of tables."""

import csv
import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ...common.errors import UserError, cannot_read
from ...common.files import Proof, replacing
from .words import NUMBER

JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_LINES)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
ESCAPED_STARTS = tuple(f"'{start}" for start in FORMULA_STARTS)
BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".zip")
# What a damaged, encrypted or oddly compressed file raises.
READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError)

File = Path | zipfile.Path
Cell = str | int | float


def kind_of(path: File) -> str:
    """The suffix, looking through `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: File) -> str:
    """Every kind of line end becomes a newline."""
    if kind_of(path) in BINARY_SUFFIXES:
        raise UserError(f"{path} is not a text file. Unpack it, or save it as CSV.")
    try:
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except READ_ERRORS as error:
        raise cannot_read(path, error) from error


@contextmanager
def writing(path: Path, is_ours: Proof | None = None) -> Iterator[TextIO]:
    """The name of a file that is not UTF-8 is written as the bytes that it has."""
    with replacing(path, is_ours) as partial:
        binary = gzip.GzipFile(partial, "wb") if path.suffix.lower() == ".gz" else partial.open("wb")
        with io.TextIOWrapper(binary, encoding="utf-8", errors="surrogateescape", newline="") as file:
            yield file


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]], headed: bool = True, is_ours: Proof | None = None
) -> None:
    """JSON Lines, TSV or CSV, by the suffix. In the last two, an apostrophe keeps text from becoming a formula."""
    with writing(path, is_ours) as file:
        if kind_of(path) in JSON_LINES:
            records = (dict(zip(header, row, strict=True)) for row in rows)
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            return
        delimiter = "," if kind_of(path) == ".csv" else "\t"
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        if headed:
            writer.writerow(map(_escaped, header))
        writer.writerows(map(_escaped, row) for row in rows)


def _escaped(cell: Cell) -> Cell:
    if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) and not NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def unescaped(cell: str) -> str:
    """Without the apostrophe that `write_table` adds."""
    return cell[1:] if cell.startswith(ESCAPED_STARTS) else cell
