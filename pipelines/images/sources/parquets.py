"""Parquet shards. They are read in order, to be packed or scanned."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ....common.byte_files import ByteFile
from ....common.errors import UserError
from ..pixels import BadImage
from .base import Source
from .labels import number_classes

if TYPE_CHECKING:
    from pyarrow import ChunkedArray, Schema
    from pyarrow.parquet import ParquetFile

PARQUET_SUFFIXES = (".parquet",)


class NoImageColumn(UserError):
    """The file is a table of something else."""


@contextmanager
def _opened(shard: ByteFile) -> Iterator["ParquetFile"]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(shard.stream()) as file:
            yield file
    except (OSError, ValueError) as error:
        raise UserError(f"{shard.path} is damaged or unreadable: {str(error).splitlines()[0]}") from error


class Parquets(Source):
    """Image sets as Hugging Face stores them: a column of {bytes, path}, and class names in the schema."""

    sequential = True

    def __init__(self, path: Path, shards: list[ByteFile], label_column: str | None = None) -> None:
        self.path = path
        self._groups: list[tuple[ByteFile, str, int]] = []  # shard, image column, row group
        self._starts: list[int] = []  # each group's first image
        self._names: list[str] = []
        self._sizes: list[int] = []
        labels: list[str | None] = []
        for shard in shards:
            with _opened(shard) as file:
                self._index(shard, file)
                labels += _labels(shard, file, label_column)
        self.labels, self.classes = number_classes(labels)
        self._read_group = lru_cache(maxsize=1)(_read_group)

    def _index(self, shard: ByteFile, file: "ParquetFile") -> None:
        column = _image_column(shard, file.schema_arrow)
        start = len(self._names)
        for group in range(file.num_row_groups):
            self._groups.append((shard, column, group))
            self._starts.append(start)
            start += file.metadata.row_group(group).num_rows
        paths = file.read([f"{column}.path"]).flatten().column(0).to_pylist()
        self._names += [name or f"{shard.path.name}/{row}" for row, name in enumerate(paths)]
        self._sizes += [shard.length // max(len(paths), 1)] * len(paths)

    def name(self, image: int) -> str:
        return self._names[image]

    def read(self, image: int) -> bytes:
        group = bisect_right(self._starts, image) - 1
        data = self._read_group(*self._groups[group])[image - self._starts[group]].as_py()
        if data is None:
            raise BadImage("its row holds no bytes")
        return data

    def sizes(self) -> NDArray[np.int64]:
        """Each image's even share of its shard, since the true sizes would take reading it all."""
        return np.array(self._sizes, np.int64)


def _read_group(shard: ByteFile, column: str, group: int) -> "ChunkedArray":
    with _opened(shard) as file:
        return file.read_row_group(group, [f"{column}.bytes"]).flatten().column(0)


def _image_column(shard: ByteFile, schema: "Schema") -> str:
    for field in schema:
        if {"bytes", "path"} <= {child.name for child in getattr(field.type, "fields", [])}:
            return field.name
    raise NoImageColumn(
        f"{shard.path} has no column of images ({{bytes, path}}). Its columns: {', '.join(schema.names)}."
    )


def _labels(shard: ByteFile, file: "ParquetFile", chosen: str | None) -> list[str | None]:
    schema = file.schema_arrow
    description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = description.get("info", {}).get("features", {})
    class_names = {name: entry["names"] for name, entry in features.items() if "names" in entry}
    if chosen and chosen not in schema.names:
        raise UserError(f"{shard.path} has no column {chosen!r}. Its columns: {', '.join(schema.names)}.")
    columns = [chosen] if chosen else [name for name in schema.names if name.lower() in ("label", "labels")]
    columns = columns or list(class_names)
    if len(columns) > 1:
        raise UserError(
            f"{shard.path} has several columns of labels: {', '.join(columns)}. Choose with --label-column."
        )
    if not columns:
        return [None] * file.metadata.num_rows
    names = {str(number): name for number, name in enumerate(class_names.get(columns[0], []))}
    values = file.read(columns).column(0).to_pylist()
    # Hugging Face marks hidden test labels with -1.
    return [None if value in (None, -1) else names.get(str(value), str(value)) for value in values]
