"""Telling the names of splits from the names of classes."""

import re
from collections import defaultdict
from collections.abc import Iterable

from .base import Split
from .labels import NO_LABEL

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainval", *NO_LABEL), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "valset", "validset", "dev", "eval", "evaluation"), Split.VAL),
    **dict.fromkeys(("test", "testing", "testset"), Split.TEST),
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "leftimg"}
FILLER_WORDS = {"set", "data", "dataset", "split", "photos", "frames", *IMAGE_WORDS}

Folder = tuple[str, ...]
Tree = dict[Folder, set[str]]  # the names of each folder's subfolders


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def named_split(name: str) -> Split | None:
    """The split that one of the name's words states."""
    splits = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def subfolders(folders: Iterable[Folder]) -> Tree:
    tree = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            tree[folder[:depth]].add(name)
    return dict(tree)


def splits_in(parent: Folder, tree: Tree) -> dict[str, Split]:
    """The subfolders that are splits. `train` may be a class too, so a split needs a partner named alike."""
    alike: dict[Folder, dict[str, Split]] = defaultdict(dict)
    for name in sorted(tree[parent]):
        split = named_split(name)
        if split is not None:
            rest = tuple(word for word in words(name) if word not in SPLIT_WORDS and word not in FILLER_WORDS)
            alike[rest][name] = split
    splits = max(alike.values(), key=len, default={})
    labelled = {split for name, split in splits.items() if not is_unlabelled(name)}
    others = len(tree[parent]) - len(splits)
    hold_folders = any((*parent, name) in tree for name in splits)
    if len(labelled) > 1:
        return splits if others <= len(splits) or hold_folders else {}
    is_train_with_unlabelled = labelled == {Split.TRAIN} and len(splits) > 1 and not others
    return splits if is_train_with_unlabelled else {}


def is_unlabelled(name: str) -> bool:
    return any(word in NO_LABEL for word in words(name))
