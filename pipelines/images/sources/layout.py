"""What the paths of a set's images say: their splits, their classes, and which of them are masks.

Only names are looked at, so one rule serves folders, tar files and the packs made from them.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .base import Source, Split, select
from .labels import NO_LABEL, folder_labels, folder_of, number_classes

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainval", *NO_LABEL), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "valset", "validset", "dev", "eval", "evaluation"), Split.VAL),
    **dict.fromkeys(("test", "testing", "testset"), Split.TEST),
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "photos", "frames", "rgb", "leftimg"}
MASK_WORDS = {
    *("mask", "masks", "annotation", "annotations", "label", "labels", "seg", "segmentation", "segmentations"),
    *("gt", "gtfine", "gtcoarse", "groundtruth", "truth", "trimaps", "segmentationclass", "segmentationobject"),
}
FILLER_WORDS = {"set", "data", "dataset", "split", *IMAGE_WORDS}
MASK_FILE = re.compile(r"(.+)[_.-](mask|seg|segmentation)(_\d+)?\.\w+", re.IGNORECASE)

MASKS = "masks of other images"
OUTSIDE_SPLITS = "outside the train, val and test splits"

Folder = tuple[str, ...]


@dataclass(frozen=True)
class Place:
    """What a folder says of the images in it."""

    split: Split = Split.TRAIN
    class_folders: Folder = ()  # its path without the folder that names the split
    left_out: str | None = None  # the reason


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def named_split(name: str) -> Split | None:
    """The split that one of the name's words states."""
    splits = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def arranged(source: Source, relabel: bool) -> Source:
    """The source with its splits and without its masks. With `relabel`, its folders give the classes too."""
    names = source.layout_names()
    numbers: dict[str, int] = {}
    folder_ids = np.array([numbers.setdefault(folder_of(name), len(numbers)) for name in names], np.int64)
    places = _places([tuple(folder.split("/")) if folder else () for folder in numbers])

    splits = np.array([place.split for place in places], np.int8)
    if splits.any():
        source.splits = splits[folder_ids]
    if relabel:
        labels, source.classes = number_classes(_classes(places))
        source.labels = labels[folder_ids]

    in_mask_folder = np.array([place.left_out == MASKS for place in places], bool)[folder_ids]
    is_mask = in_mask_folder | _mask_files(names)
    is_outside = np.array([place.left_out == OUTSIDE_SPLITS for place in places], bool)[folder_ids] & ~is_mask
    source.leave_out(MASKS, [source.name(image) for image in np.flatnonzero(is_mask).tolist()])
    source.leave_out(OUTSIDE_SPLITS, [source.name(image) for image in np.flatnonzero(is_outside).tolist()])
    return select(source, ~(is_mask | is_outside))


def _mask_files(names: Sequence[str]) -> NDArray[np.bool_]:
    """Marks files such as `a_mask.png` that lie beside an `a.jpg`."""
    is_mask = np.zeros(len(names), bool)
    suspects = [image for image, name in enumerate(names) if "mask" in name or "seg" in name]
    stems = {name.rpartition(".")[0] for name in names} if suspects else set()
    for image in suspects:
        match = MASK_FILE.fullmatch(names[image])
        is_mask[image] = match is not None and match[1] in stems
    return is_mask


def _places(folders: list[Folder]) -> list[Place]:
    masks = _mask_folders(_subfolders(folders))
    is_mask = [not masks.isdisjoint(_lineage(folder)) for folder in folders]
    subfolders = _subfolders(folder for folder, masked in zip(folders, is_mask, strict=True) if not masked)
    splits = {parent: _splits_in(parent, subfolders) for parent in subfolders}
    return [
        Place(left_out=MASKS) if masked else _place(folder, splits)
        for folder, masked in zip(folders, is_mask, strict=True)
    ]


def _lineage(folder: Folder) -> list[Folder]:
    """From the root down to the folder itself."""
    return [folder[:depth] for depth in range(len(folder) + 1)]


def _subfolders(folders: Iterable[Folder]) -> dict[Folder, set[str]]:
    subfolders = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            subfolders[folder[:depth]].add(name)
    return dict(subfolders)


def _mask_folders(subfolders: dict[Folder, set[str]]) -> set[Folder]:
    """A folder holds masks if it is named so and has the images beside it. Alone, `mask` may well be a class."""
    masks = set()
    for parent, names in subfolders.items():
        suspects = {name for name in names if _names_masks(name)}
        if suspects and any(_names_images(name) for name in names - suspects):
            masks |= {(*parent, name) for name in suspects}
    return masks


def _names_masks(name: str) -> bool:
    own = set(words(name)) - FILLER_WORDS - set(SPLIT_WORDS) - {"ground", "binary", "semantic", "instance"}
    is_split_of_scenes = own == {"seg"} and named_split(name) is not None  # `seg_train`, in Intel's scenes
    return bool(own) and own <= MASK_WORDS and not is_split_of_scenes


def _names_images(name: str) -> bool:
    own = set(words(name)) - {"bit", "original", "raw"}  # Cityscapes has `leftImg8bit`
    return bool(own) and own <= IMAGE_WORDS | set(SPLIT_WORDS) and not own <= set(NO_LABEL)


def _splits_in(parent: Folder, subfolders: dict[Folder, set[str]]) -> dict[str, Split]:
    """The subfolders that are splits. `train` may be a class too, so a split needs a partner named alike."""
    alike: dict[Folder, dict[str, Split]] = defaultdict(dict)
    for name in sorted(subfolders[parent]):
        split = named_split(name)
        if split is not None:
            rest = tuple(word for word in words(name) if word not in SPLIT_WORDS and word not in FILLER_WORDS)
            alike[rest][name] = split
    splits = max(alike.values(), key=len, default={})
    labelled = {split for name, split in splits.items() if not _is_unlabelled(name)}
    others = len(subfolders[parent]) - len(splits)
    hold_folders = any((*parent, name) in subfolders for name in splits)
    if len(labelled) > 1:
        return splits if others <= len(splits) or hold_folders else {}
    is_train_with_unlabelled = labelled == {Split.TRAIN} and len(splits) > 1 and not others
    return splits if is_train_with_unlabelled else {}


def _is_unlabelled(name: str) -> bool:
    return any(word in NO_LABEL for word in words(name))


def _place(folder: Folder, splits: dict[Folder, dict[str, Split]]) -> Place:
    for depth, parent in enumerate(_lineage(folder)):
        if not splits.get(parent):
            continue
        if parent == folder or folder[depth] not in splits[parent]:
            return Place(left_out=OUTSIDE_SPLITS)
        name = folder[depth]
        below = folder[depth + 1 :]
        if _is_unlabelled(name):
            return Place(class_folders=(NO_LABEL[0],))
        return Place(splits[parent][name], parent + below)
    return Place(class_folders=folder)


def _classes(places: list[Place]) -> list[str | None]:
    """Each folder's class. Splits are labelled one by one, as each may be nested in its own way."""
    has_splits = any(place.split != Split.TRAIN for place in places)
    groups: dict[Split, set[Folder]] = defaultdict(set)
    for place in places:
        if not place.left_out:
            groups[place.split].add(place.class_folders)

    class_of: dict[tuple[Split, Folder], str | None] = {}
    for split, group in groups.items():
        folders = sorted(group - {(NO_LABEL[0],)} if has_splits else group)
        if len(folders) > 1 or not has_splits:
            labels = folder_labels(["/".join([*folder, ""]) for folder in folders])
            class_of |= {(split, folder): label for folder, label in zip(folders, labels, strict=True)}
    known = set(class_of.values())
    return [None if place.left_out else _class_of(place, class_of, known) for place in places]


def _class_of(
    place: Place, class_of: dict[tuple[Split, Folder], str | None], known: Collection[str | None]
) -> str | None:
    key = place.split, place.class_folders
    if key in class_of:
        return class_of[key]
    # A split's only folder, such as `test/images`, is a class only if another split has that class.
    return next((name for name in place.class_folders if name in known), None)
