"""Tar, WebDataset and Parquet shards. They are read in order, to be packed or scanned."""

import json
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.errors import UserError, import_extra
from ..pixels import BadImage
from .base import Source, folder_labels, is_hidden, is_image_name, number_classes

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
PARQUET_SUFFIXES = (".parquet",)


@contextmanager
def _reading(shard: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, zlib.error, EOFError, OSError, ValueError) as error:
        raise UserError(f"{shard} is damaged or unreadable: {str(error).splitlines()[0]}") from error


def _sample_key(name: str) -> str:
    """WebDataset groups files by their path up to the first dot of the file's name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


class Tars(Source):
    """Labels come from a sample's `.cls` file, the `label` of its `.json` file, or else class folders."""

    sequential = True

    def __init__(self, path: Path, shards: list[Path]) -> None:
        self.path = path
        self._members: list[tuple[Path, str, int, int]] = []  # shard, name, offset, size
        stated: list[str | None] = []
        for shard in shards:
            with _reading(shard):
                stated += self._index(shard)
        names = [name for _, name, _, _ in self._members]
        self._qualified = len(set(names)) < len(names)  # shards may each number their files from zero
        self.labels, self.classes = number_classes(stated if any(stated) else folder_labels(names))
        self._open = lru_cache(maxsize=1)(tarfile.open)

    def _index(self, shard: Path) -> list[str | None]:
        keys, stated = [], {}
        with tarfile.open(shard) as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                if member.isdir() or any(map(is_hidden, name.parts)):
                    continue
                key, suffix = _sample_key(str(name)), name.suffix.lower()
                if is_image_name(name.name):
                    stored = _link_target(archive, member)
                    self._members.append((shard, str(name), stored.offset_data, stored.size))
                    keys.append(key)
                elif suffix in (".cls", ".json") and member.isfile() and (file := archive.extractfile(member)):
                    if suffix == ".cls":
                        stated[key] = file.read().decode().strip()
                    elif isinstance(fields := json.load(file), dict) and fields.get("label") is not None:
                        stated.setdefault(key, str(fields["label"]))
        return [stated.get(key) for key in keys]

    def name(self, image: int) -> str:
        shard, name, _, _ = self._members[image]
        return f"{shard.name}/{name}" if self._qualified else name

    def read(self, image: int) -> bytes:
        shard, name, offset, size = self._members[image]
        member = tarfile.TarInfo(name)
        member.offset_data, member.size = offset, size
        with _reading(shard):
            file = self._open(shard).extractfile(member)
            return file.read() if file else b""

    def sizes(self) -> NDArray[np.int64]:
        return np.array([size for *_, size in self._members], np.int64)


def _link_target(archive: tarfile.TarFile, member: tarfile.TarInfo) -> tarfile.TarInfo:
    """tar stores a repeated file once. Any other link has no bytes here, and so counts as an empty file."""
    return archive.getmember(member.linkname) if member.islnk() else member


class Parquets(Source):
    """Image sets as Hugging Face stores them: a column of {bytes, path}, and class names in the schema."""

    sequential = True

    def __init__(self, path: Path, shards: list[Path], label_column: str | None = None) -> None:
        parquet = import_extra("pyarrow.parquet", "pip install pyarrow")
        self.path = path
        self._groups: list[tuple[Path, str, int]] = []  # shard, image column, row group
        self._names: list[str] = []
        starts: list[int] = []
        labels: list[str | None] = []
        for shard in shards:
            with _reading(shard), parquet.ParquetFile(shard) as file:
                images = _image_column(shard, file.schema_arrow)
                rows = file.metadata.num_rows
                groups = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
                self._groups += [(shard, images, group) for group in range(len(groups))]
                starts += (len(self._names) + np.cumsum([0, *groups])[:-1]).tolist()
                paths = file.read([f"{images}.path"]).flatten().column(0).to_pylist()
                self._names += [name or f"{shard.name}/{row}" for row, name in zip(range(rows), paths, strict=True)]
                labels += _parquet_labels(shard, file, label_column)
        self._starts = np.array(starts)
        self._shard_sizes = np.array([shard.stat().st_size for shard in shards], np.int64)
        self.labels, self.classes = number_classes(labels)

        @lru_cache(maxsize=1)
        def read_group(shard: Path, images: str, group: int) -> Any:
            with _reading(shard), parquet.ParquetFile(shard) as file:
                return file.read_row_group(group, [f"{images}.bytes"]).flatten().column(0)

        self._read_group = read_group

    def name(self, image: int) -> str:
        return self._names[image]

    def read(self, image: int) -> bytes:
        group = int(np.searchsorted(self._starts, image, side="right")) - 1
        data = self._read_group(*self._groups[group])[image - int(self._starts[group])].as_py()
        if data is None:
            raise BadImage("its row holds no bytes")
        return data

    def sizes(self) -> NDArray[np.int64]:
        return self._shard_sizes


def _image_column(shard: Path, schema: Any) -> str:
    for field in schema:
        if {"bytes", "path"} <= {child.name for child in getattr(field.type, "fields", [])}:
            return field.name
    raise UserError(f"{shard} has no column of images ({{bytes, path}}). Its columns: {', '.join(schema.names)}.")


def _parquet_labels(shard: Path, file: Any, chosen: str | None) -> list[str | None]:
    schema = file.schema_arrow
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_names = {name: entry["names"] for name, entry in described.items() if "names" in entry}
    if chosen and chosen not in schema.names:
        raise UserError(f"{shard} has no column {chosen!r}. Its columns: {', '.join(schema.names)}.")
    columns = [chosen] if chosen else [name for name in schema.names if name.lower() in ("label", "labels")]
    columns = columns or list(class_names)
    if len(columns) > 1:
        raise UserError(f"{shard} has several columns of labels: {', '.join(columns)}. Choose with --label-column.")
    if not columns:
        return [None] * file.metadata.num_rows
    names = class_names.get(columns[0])
    values = file.read(columns).column(0).to_pylist()
    # Hugging Face marks hidden test labels with -1.
    return [None if value in (None, -1) else names[value] if names else str(value) for value in values]
