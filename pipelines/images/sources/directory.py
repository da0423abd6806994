"""Opening a folder: which of its files are the data, and what labels it keeps for them."""

from collections.abc import Iterable
from pathlib import Path

from .base import Source, is_image_name
from .folder import Files, walk
from .label_tables import apply_label_tables, is_label_table
from .layout import arranged
from .own_files import OWN_FILES, own_files
from .parquets import NoImageColumn
from .shards import is_shard_name, open_shards
from .skipped import leave_out_hidden, leave_out_unread

MOST_PREVIEWS_PER_SHARD = 100  # with more loose images than this, the shards are not even opened
BESIDE_SHARDS = "loose images beside the shards"
BESIDE_IMAGES = "archives beside the images (give one by name to read it)"


def open_folder(folder: Path, label_column: str | None) -> Source:
    hidden: list[str] = []
    names = list(walk(str(folder), bool, hidden))
    own = own_files(folder, names)
    images, shards, tables, others = _by_kind(name for name in names if name not in own)

    source = _shards_if_larger(folder, shards, len(images), label_column)
    if source is None:
        source = arranged(Files(folder, folder, images, [None] * len(images)), relabel=True)
        source.leave_out(BESIDE_IMAGES, shards)
        if tables:
            tables = apply_label_tables(source, folder, tables, label_column)
    else:
        source.leave_out(BESIDE_SHARDS, images)
    leave_out_unread(source, tables + others)
    leave_out_hidden(source, hidden)
    source.leave_out(OWN_FILES, sorted(own))
    return source


def _by_kind(names: Iterable[str]) -> tuple[list[str], list[str], list[str], list[str]]:
    """Images, shards, tables of labels, and the rest."""
    images = []
    shards = []
    tables = []
    others = []
    for name in names:
        if is_image_name(name):
            images.append(name)
        elif is_shard_name(name):
            shards.append(name)
        elif is_label_table(name):
            tables.append(name)
        else:
            others.append(name)
    return images, shards, tables, others


def _shards_if_larger(folder: Path, shards: list[str], loose_images: int, label_column: str | None) -> Source | None:
    """Shards may come with previews, and images with the archive that they were unpacked from."""
    if not shards or loose_images > MOST_PREVIEWS_PER_SHARD * len(shards):
        return None
    try:
        source = open_shards(folder, [folder / name for name in shards], label_column)
    except NoImageColumn:
        if loose_images:
            return None
        raise
    return source if len(source) > loose_images or not loose_images else None
