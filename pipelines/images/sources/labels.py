"""From labels as people write them to numbered classes."""

import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...tables.words import without_point

UNLABELLED = -1
NO_LABEL = ("unlabelled", "unlabeled")  # as the name of a folder, or in a column of labels
MISSING_VALUES = ("nan", "n/a", "#n/a", "<na>", "null")  # as pandas, spreadsheets and databases write them


def number_classes(labels: Sequence[str | None]) -> tuple[NDArray[np.int32], list[str]]:
    classes = sorted(label for label in set(labels) if label and label.lower() not in NO_LABEL)
    numbers: dict[str | None, int] = {label: number for number, label in enumerate(classes)}
    return np.array([numbers.get(label, UNLABELLED) for label in labels], np.int32), classes


def rename_classes(labels: NDArray[np.int32], names: Sequence[str | None]) -> tuple[NDArray[np.int32], list[str]]:
    """Class `n` becomes `names[n]`. Classes of one name merge, and those named None become unlabelled."""
    numbers, classes = number_classes([*names, None])  # the last entry serves UNLABELLED, which is -1
    return numbers[labels], classes


def labels_among(labels: NDArray[np.int32], classes: Sequence[str], others: Sequence[str]) -> NDArray[np.int32]:
    """The same labels as positions in `others`. An image of a class that is not there becomes unlabelled."""
    numbers = {name: number for number, name in enumerate(others)}
    return np.array([*(numbers.get(name, UNLABELLED) for name in classes), UNLABELLED], np.int32)[labels]


def label_names(labels: NDArray[np.int32], classes: Sequence[str]) -> list[str | None]:
    names = [*classes, None]
    return [names[label] for label in labels.tolist()]


def stated_classes(values: Sequence[str]) -> list[str | None]:
    """The class that each distinct value of a label column means: `1.0` is `1`, and `-1` and `NaN` are none."""
    names = [without_point(value) for value in values]
    is_signed_scale = "-2" in names  # on a scale such as -2 to 2, -1 is a value like the others
    missing = MISSING_VALUES if is_signed_scale else (*MISSING_VALUES, "-1")
    return [None if name.lower() in missing else name for name in names]


def with_escaped_bytes(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8. They are shown as escapes, such as \\xe9."""
    return os.fsencode(name).decode(errors="backslashreplace")


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def folder_labels(names: Sequence[str]) -> list[str | None]:
    """An image's class is the first folder in which paths differ; in a lone chain of folders, the last one."""
    folders = {folder_of(name) for name in names}
    shared = os.path.commonprefix([folder.split("/") for folder in folders])  # noqa: RUF071 (of lists)
    depth = len(shared) - (len(folders) == 1)
    label_of = {folder: next(iter(folder.split("/")[depth:]), None) for folder in folders}
    return [label_of[folder_of(name)] for name in names]
