"""Addresses such as s3://bucket/photos. They travel as paths do, and are reached through fsspec."""

import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, NamedTuple, Self

from .errors import UserError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

SCHEME = re.compile(r"[a-z][a-z0-9+:]+:/")  # with one slash, as Path merges the two
RETRY_SECONDS = (0.1, 0.5, 2.0, 8.0, 20.0)
# Stores have their own words for what changes with an object's content. The first that is there counts.
VERSION_FIELDS = ("ETag", "etag", "blob_id", "mtime", "last_modified", "Last-Modified", "created")


class ObjectInfo(NamedTuple):
    """One object in a store."""

    size: int
    version: str


class Url(PosixPath):
    def __str__(self) -> str:
        return super().__str__().replace(":/", "://")

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self._request(_kind) is not None

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._request(_kind) == "directory"

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._request(_kind) == "file"

    def describe(self) -> ObjectInfo:
        return self._object_info(self._request(lambda store, path: store.info(path, refresh=True)))

    def objects(self) -> dict[str, ObjectInfo]:
        """Everything below this folder, by its relative path."""

        def find(store: "AbstractFileSystem", path: str) -> dict[str, Mapping[str, object]]:
            store.invalidate_cache()
            found = store.find(path, detail=True)
            return {name.removeprefix(path).lstrip("/"): info for name, info in found.items()}

        # Consoles mark a folder with an empty object whose name ends in a slash.
        return {name: self._object_info(info) for name, info in self._request(find).items() if name.rpartition("/")[2]}

    def fetch(self, start: int, stop: int) -> bytes:
        def get(store: "AbstractFileSystem", path: str) -> bytes:
            data = store.cat_file(path, start=start, end=stop)
            if len(data) != stop - start:
                raise OSError(f"{len(data):,} bytes came where {stop - start:,} were asked for")
            return data

        return self._request(get)

    def _object_info(self, info: Mapping[str, object]) -> ObjectInfo:
        size = info.get("size")
        if not isinstance(size, int):
            raise UserError(f"The server of {self} does not state the sizes of its files. Download the data first.")
        return ObjectInfo(size, next((str(info[field]) for field in VERSION_FIELDS if field in info), ""))

    def _request[Result](self, request: Callable[["AbstractFileSystem", str], Result]) -> Result:
        import fsspec  # slow to import, and local paths do not need it

        try:
            store, path = fsspec.url_to_fs(str(self))
        except (ImportError, ValueError) as error:  # fsspec names the package that a scheme needs
            raise UserError(f"Cannot read {self}: {error}.") from error
        waits = list(RETRY_SECONDS)
        while True:
            try:
                return request(store, path)
            except FileNotFoundError as error:
                raise UserError(f"{self} does not exist.") from error
            except Exception as error:  # each store has its own types
                if _is_final(error) or not waits:
                    raise UserError(f"Cannot read {self}: {type(error).__name__}: {error}") from error
                time.sleep(waits.pop(0))


def _kind(store: "AbstractFileSystem", path: str) -> str | None:
    store.invalidate_cache(path)
    try:
        return store.info(path)["type"]
    except FileNotFoundError:
        return None


def _is_final(error: Exception) -> bool:
    return isinstance(error, PermissionError) or "Credential" in type(error).__name__


def as_path(where: str | Path) -> Path:
    """A Url if `where` starts with a scheme, even after it has been through Path."""
    text = str(where)
    if not SCHEME.match(text) or os.path.lexists(text):
        return Path(where)
    if text.startswith("file:/"):
        return Path("/", text.removeprefix("file:").lstrip("/"))
    return Url(text)
