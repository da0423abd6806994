"""Opening a folder: which of its files are the data, and what labels it keeps for them."""

from pathlib import Path

from .base import Source, is_image_name
from .folder import Files, walk
from .layout import arranged
from .parquets import NoImageColumn
from .shards import is_shard_name, open_shards
from .skipped import leave_out_hidden, leave_out_unread

MOST_PREVIEWS_PER_SHARD = 100  # with more loose images than this, the shards are not even opened
BESIDE_SHARDS = "loose images beside the shards"
BESIDE_IMAGES = "archives beside the images (give one by name to read it)"


def open_folder(folder: Path, label_column: str | None) -> Source:
    hidden: list[str] = []
    images: list[str] = []
    others: list[str] = []
    for name in walk(str(folder), bool, hidden):
        (images if is_image_name(name) else others).append(name)
    shards = [name for name in others if is_shard_name(name)]
    others = [name for name in others if not is_shard_name(name)]

    source = _shards_if_larger(folder, shards, len(images), label_column)
    if source is None:
        source = arranged(Files(folder, folder, images, [None] * len(images)), relabel=True)
        source.leave_out(BESIDE_IMAGES, shards)
    else:
        source.leave_out(BESIDE_SHARDS, images)
    leave_out_unread(source, others)
    leave_out_hidden(source, hidden)
    return source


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
