"""Opening a folder: which of its files are the data, and what labels it keeps for them."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import compress
from pathlib import Path

from ....common.byte_files import download_ahead
from ....common.urls import Url
from ....common.workers import Workers
from ..pixels import BadImage
from .archives import REMOTE_THREADS
from .base import Source, is_image_name
from .cutting import cut
from .folder import RemoteFiles
from .label_tables import apply_label_tables, apply_table_contents, is_label_table
from .layout import arranged
from .own_files import OWN_FILES, own_files
from .parquets import NoImageColumn
from .reading import Reading, may_be_dicom, starts_as_dicom
from .shards import is_shard_name, open_shards
from .skipped import leave_out_hidden, leave_out_unread
from .trees import Tree, in_folder_order
from .zips import ZIP_SUFFIXES, UnreadableZip

MOST_PREVIEWS_PER_SHARD = 100  # with more loose images than this, the shards are not even opened
BESIDE_SHARDS = "loose images beside the shards"
ZIPS_BESIDE_SHARDS = "zip files beside the shards (give one by name to read it)"
BESIDE_IMAGES = "archives beside the images (give one by name to read it)"


def open_folder(tree: Tree, reading: Reading) -> Source:
    own = own_files(tree.root, tree.names)
    images, shards, tables, others = _by_kind(name for name in tree.names if name not in own)
    further = reading.further_pictures(others, _dicoms(tree, others), len(images))
    if further:
        images = sorted([*images, *further], key=in_folder_order)
        others = [name for name in others if name not in further]

    zips = [name for name in shards if name.lower().endswith(ZIP_SUFFIXES)]
    spare_zips = zips if len(zips) < len(shards) else []
    source = _shards_if_larger(tree.root, [name for name in shards if name not in spare_zips], len(images), reading)
    if source is None:
        files = tree.files(images)
        if isinstance(files, RemoteFiles):
            download_ahead(files.files)
        source = arranged(files, relabel=True)
        source.leave_out(BESIDE_IMAGES, shards)
        if tables:
            tables = _apply_tables(source, tree, tables, reading.label_column)
        source = cut(source, reading)
    else:
        source.leave_out(BESIDE_SHARDS, images)
        source.leave_out(ZIPS_BESIDE_SHARDS, spare_zips)
    leave_out_unread(source, tables + others)
    leave_out_hidden(source, tree.hidden)
    source.leave_out(OWN_FILES, sorted(own))
    return source


def _dicoms(tree: Tree, names: list[str]) -> list[str]:
    suspects = tree.files([name for name in names if may_be_dicom(name)])

    def is_dicom(image: int) -> bool:
        with suppress(BadImage, OSError), suspects.open(image) as file:
            return starts_as_dicom(file)
        return False

    return list(compress(suspects.names(), Workers(REMOTE_THREADS).map(is_dicom, range(len(suspects)))))


def _apply_tables(source: Source, tree: Tree, tables: list[str], label_column: str | None) -> list[str]:
    if not isinstance(tree.root, Url):
        return apply_label_tables(source, tree.root, tables, lambda name: (tree.root / name).exists(), label_column)
    files = tree.files(tables)
    contents = {name: files.read(number) for number, name in enumerate(tables)}
    return apply_table_contents(source, contents, tree.objects.__contains__, label_column)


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


def _shards_if_larger(folder: Path, shards: list[str], loose_images: int, reading: Reading) -> Source | None:
    """Shards may come with previews, and images with the archive that they were unpacked from."""
    if not shards or loose_images > MOST_PREVIEWS_PER_SHARD * len(shards):
        return None
    try:
        source = open_shards(folder, [folder / name for name in shards], reading)
    except (NoImageColumn, UnreadableZip):
        if loose_images:
            return None
        raise
    return source if len(source) > loose_images or not loose_images else None
