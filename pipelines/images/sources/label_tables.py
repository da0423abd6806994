"""Labels that a folder keeps in a table: Hugging Face's metadata.csv, or Tiny ImageNet's val_annotations.txt."""

import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from ....common.errors import UserError
from .base import Source
from .labels import folder_of, label_names, number_classes, rename_classes, stated_classes

# By the table's name, the folder beside it from which its paths start.
LABEL_TABLES = {"metadata.csv": "", "metadata.jsonl": "", "val_annotations.txt": "images"}
MISSING_FILES = "listed in a table of labels, but not found"
UNREAD_TABLES = "tables of labels that cannot be read"


def is_label_table(name: str) -> bool:
    return name.rpartition("/")[2] in LABEL_TABLES


def apply_table_contents(
    source: Source, tables: Mapping[str, bytes], exists: Callable[[str], bool], label_column: str | None
) -> list[str]:
    """As `apply_label_tables`, for tables that lie in an archive or a remote store."""
    inside = [name for name in tables if not name.startswith("/") and ".." not in name.split("/")]
    if not inside:
        return list(tables)
    with TemporaryDirectory() as folder:
        for name in inside:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(tables[name])
        unused = apply_label_tables(source, Path(folder), inside, exists, label_column)
    return [name for name in tables if name in unused or name not in inside]


def apply_label_tables(
    source: Source, folder: Path, tables: list[str], exists: Callable[[str], bool], label_column: str | None
) -> list[str]:
    """Relabel the images below each table that states labels. Returns the tables that state none."""
    from .listing import read_folder_labels  # loads pyarrow, which plain folders do without

    names = source.names()
    labels = label_names(source.labels, source.classes)
    unused = []
    for table in tables:
        start = posixpath.join(folder_of(table), LABEL_TABLES[posixpath.basename(table)], "")
        below = [image for image, name in enumerate(names) if name.startswith(start)]
        has_class_folders = len({labels[image] for image in below} - {None}) > 1
        try:
            listed = read_folder_labels(folder / table, label_column, guess=not has_class_folders)
        except UserError as error:
            fault = str(error).replace(str(folder / table), str(source.path / table))
            if label_column:
                raise UserError(fault) from error
            source.leave_out(UNREAD_TABLES, [fault.rstrip(".")])
            continue
        stated = _by_path(start, listed)
        if not any(stated.get(names[image]) for image in below):
            unused.append(table)
            continue
        for image in below:
            labels[image] = stated.pop(names[image], None)
        source.leave_out(MISSING_FILES, [name for name in stated if not exists(name)])
    source.labels, source.classes = number_classes(labels)
    return unused


def _by_path(start: str, listed: dict[str, str | None]) -> dict[str, str | None]:
    numbers, values = number_classes(list(listed.values()))
    labels = label_names(*rename_classes(numbers, stated_classes(values)))
    paths = [posixpath.normpath(posixpath.join(start, name)) for name in listed]
    return dict(zip(paths, labels, strict=True))
