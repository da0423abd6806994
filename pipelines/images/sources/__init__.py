"""Where images come from."""

from collections.abc import Sequence
from pathlib import Path

from ....common.errors import UserError
from .base import IMAGE_SUFFIXES, UNLABELLED, Source, Subset, is_image_name
from .beton import Beton
from .folder import Files, walk
from .listing import open_listing
from .pack import MAGIC, Pack
from .shards import PARQUET_SUFFIXES, TAR_SUFFIXES, Parquets, Tars

__all__ = ["UNLABELLED", "Source", "Subset", "open_source"]

LISTING_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".txt.gz", ".csv.gz", ".tsv.gz")
SHARD_SUFFIXES = TAR_SUFFIXES + PARQUET_SUFFIXES


def open_source(where: str | Path | Sequence[str | Path], label_column: str | None = None) -> Source:
    """A folder, a list of files, a pack, a .beton file, or tar or Parquet shards (several, or their folder)."""
    paths = [Path(path).expanduser() for path in ([where] if isinstance(where, str | Path) else where)]
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
    source = _open(paths, label_column)
    if not len(source):
        raise UserError(f"{paths[0]} holds no images. viewmill looks for: {' '.join(IMAGE_SUFFIXES)}")
    return source


def _open(paths: list[Path], label_column: str | None) -> Source:
    path = paths[0]
    name = path.name.lower()
    if len(paths) > 1 or (path.is_file() and name.endswith(SHARD_SUFFIXES)):
        return _open_shards(path, paths, label_column)
    if path.is_dir():
        files = Files.in_folder(path)
        shards = [] if len(files) else list(walk(str(path), lambda name: name.lower().endswith(SHARD_SUFFIXES)))
        return _open_shards(path, [path / shard for shard in shards], label_column) if shards else files
    if name.endswith(LISTING_SUFFIXES):
        return open_listing(path, label_column)
    if name.endswith(".beton"):
        return Beton(path)
    if is_image_name(name):
        return Files(path, path.parent, [path.name], [None])
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC and not name.endswith(".pack"):
            raise UserError(f"{path} is not a pack, a list of files, or a tar or Parquet file; or it is damaged.")
    return Pack(path)


def _open_shards(path: Path, shards: list[Path], label_column: str | None) -> Source:
    if all(shard.name.lower().endswith(TAR_SUFFIXES) for shard in shards):
        return Tars(path, shards)
    if all(shard.name.lower().endswith(PARQUET_SUFFIXES) for shard in shards):
        return Parquets(path, shards, label_column)
    raise UserError("Several sources can be read together only if all are tar files or all are Parquet files.")
