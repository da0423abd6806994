"""Labels that a folder keeps in a table: Hugging Face's metadata.csv, or Tiny ImageNet's val_annotations.txt."""

import posixpath
from pathlib import Path

from ....common.errors import UserError
from .base import Source
from .labels import folder_of, label_names, number_classes, rename_classes, stated_classes

# By the table's name, the folder beside it from which its paths start.
LABEL_TABLES = {"metadata.csv": "", "metadata.jsonl": "", "val_annotations.txt": "images"}
MISSING_FILES = "listed in a table of labels, but not found"
UNREAD_TABLES = "tables of labels that cannot be read"


def is_label_table(name: str) -> bool:
    return name.rpartition("/")[2] in LABEL_TABLES


def apply_label_tables(source: Source, folder: Path, tables: list[str], label_column: str | None) -> list[str]:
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
            if label_column:
                raise
            source.leave_out(UNREAD_TABLES, [str(error).rstrip(".")])
            continue
        stated = _by_path(start, listed)
        if not any(stated.get(names[image]) for image in below):
            unused.append(table)
            continue
        for image in below:
            labels[image] = stated.pop(names[image], None)
        source.leave_out(MISSING_FILES, [name for name in stated if not (folder / name).exists()])
    source.labels, source.classes = number_classes(labels)
    return unused


def _by_path(start: str, listed: dict[str, str | None]) -> dict[str, str | None]:
    numbers, values = number_classes(list(listed.values()))
    labels = label_names(*rename_classes(numbers, stated_classes(values)))
    paths = [posixpath.normpath(posixpath.join(start, name)) for name in listed]
    return dict(zip(paths, labels, strict=True))
