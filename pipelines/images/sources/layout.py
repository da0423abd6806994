"""What the paths of a set's images say: their splits, their classes, and which of them are masks.

Only names are looked at, so one rule serves folders, tar files and the packs made from them.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .base import Source, Split, select
from .labels import folder_labels, folder_of, number_classes
from .masks import MASKS, mask_files, mask_folders
from .splits import Folder, is_unlabelled, splits_in, subfolders

OUTSIDE_SPLITS = "outside the train, val and test splits"


@dataclass(frozen=True)
class Place:
    """What a folder says of the images in it."""

    split: Split = Split.TRAIN
    class_folders: Folder | None = None  # its path without the split's folder; None if it has no class
    left_out: str | None = None  # the reason


def arranged(source: Source, relabel: bool) -> Source:
    """The source with its splits and without its masks. With `relabel`, its folders give the classes too."""
    names = source.layout_names()
    numbers: dict[str, int] = {}
    folder_ids = np.array([numbers.setdefault(folder_of(name), len(numbers)) for name in names], np.int64)
    folders = [tuple(folder.split("/")) if folder else () for folder in numbers]
    places = _places(folders, mask_folders(subfolders(folders), names))

    splits = np.array([place.split for place in places], np.int8)
    if splits.any():
        source.splits = splits[folder_ids]
    if relabel:
        labels, source.classes = number_classes(_classes(places))
        source.labels = labels[folder_ids]

    in_mask_folder = np.array([place.left_out == MASKS for place in places], bool)[folder_ids]
    is_mask = in_mask_folder | mask_files(names)
    is_outside = np.array([place.left_out == OUTSIDE_SPLITS for place in places], bool)[folder_ids] & ~is_mask
    source.leave_out(MASKS, [source.name(image) for image in np.flatnonzero(is_mask).tolist()])
    source.leave_out(OUTSIDE_SPLITS, [source.name(image) for image in np.flatnonzero(is_outside).tolist()])
    return select(source, ~(is_mask | is_outside))


def _places(folders: list[Folder], masks: set[Folder]) -> list[Place]:
    of_masks = {folder for folder in folders if not masks.isdisjoint(_lineage(folder))}
    tree = subfolders(folder for folder in folders if folder not in of_masks)
    splits = {parent: splits_in(parent, tree) for parent in tree}
    return [Place(left_out=MASKS) if folder in of_masks else _place(folder, splits) for folder in folders]


def _lineage(folder: Folder) -> list[Folder]:
    """From the root down to the folder itself."""
    return [folder[:depth] for depth in range(len(folder) + 1)]


def _place(folder: Folder, splits: dict[Folder, dict[str, Split]]) -> Place:
    for depth, parent in enumerate(_lineage(folder)):
        if not splits.get(parent):
            continue
        if parent == folder or folder[depth] not in splits[parent]:
            return Place(left_out=OUTSIDE_SPLITS)
        name = folder[depth]
        below = folder[depth + 1 :]
        if is_unlabelled(name):
            return Place()
        return Place(splits[parent][name], parent + below)
    return Place(class_folders=folder)


def _classes(places: list[Place]) -> list[str | None]:
    """Each folder's class. Splits are labelled one by one, as each may be nested in its own way."""
    groups: dict[Split, set[Folder]] = defaultdict(set)
    for place in places:
        if place.class_folders is not None:
            groups[place.split].add(place.class_folders)

    class_of: dict[Place, str | None] = {}
    for split, group in groups.items():
        if len(group) > 1 or len(groups) == 1:
            folders = list(group)
            labels = folder_labels(["/".join([*folder, ""]) for folder in folders])
            class_of |= {Place(split, folder): label for folder, label in zip(folders, labels, strict=True)}

    # A split's only folder, such as `test/images`, is a class only if another split has that class.
    known = set(class_of.values())
    for place in places:
        if place not in class_of:
            class_of[place] = next((name for name in place.class_folders or () if name in known), None)
    return [class_of[place] for place in places]
