"""Telling segmentation masks from images, by their paths."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from .splits import FILLER_WORDS, IMAGE_WORDS, SPLIT_WORDS, Folder, Tree, named_split, words

MASK_WORDS = {
    *("mask", "masks", "annotation", "annotations", "label", "labels", "seg", "segmentation", "segmentations"),
    *("gt", "gtfine", "gtcoarse", "groundtruth", "truth", "trimaps", "segmentationclass", "segmentationobject"),
}
MASK_FILE = re.compile(r"(.+)[_.-](mask|seg|segmentation)(_\d+)?\.\w+", re.IGNORECASE)
MASKS = "masks of other images"


def mask_files(names: Sequence[str]) -> NDArray[np.bool_]:
    """Marks files such as `a_mask.png` that lie beside an `a.jpg`."""
    is_mask = np.zeros(len(names), bool)
    suspects = [image for image, name in enumerate(map(str.lower, names)) if "mask" in name or "seg" in name]
    stems = {name.rpartition(".")[0] for name in names} if suspects else set()
    for image in suspects:
        match = MASK_FILE.fullmatch(names[image])
        is_mask[image] = match is not None and match[1] in stems
    return is_mask


def mask_folders(tree: Tree, names: Sequence[str]) -> set[Folder]:
    """A folder holds masks if it is named so and has their images beside it. Otherwise `mask` may well be a class."""
    in_order = cache(lambda: sorted(names))
    masks = set()
    for parent, children in tree.items():
        suspects = {child for child in children if _names_masks(child)}
        others = children - suspects
        if not suspects or not others:
            continue
        if any(map(_names_images, others)) or all(named_split(other) is not None for other in others):
            masks |= {(*parent, suspect) for suspect in suspects}
        elif len(others) == 1 and "mask" not in min(others).lower():  # such as `tiles`, but not `no_mask`
            images = _stems(in_order(), (*parent, min(others)))
            folders = [(*parent, suspect) for suspect in suspects]
            masks |= {folder for folder in folders if _stems(in_order(), folder) <= images}
    return masks


def _stems(names: Sequence[str], folder: Folder) -> set[str]:
    """Of the sorted names below a folder. They are found by halving, as a set may have many such folders."""
    prefix = "/".join(folder)
    below = names[bisect_left(names, f"{prefix}/") : bisect_left(names, f"{prefix}0")]  # "0" follows "/"
    return {name[len(prefix) :].rpartition(".")[0] for name in below}


def _names_masks(name: str) -> bool:
    own = set(words(name)) - FILLER_WORDS - set(SPLIT_WORDS) - {"ground", "binary", "semantic", "instance"}
    is_split_of_scenes = own == {"seg"} and named_split(name) is not None  # `seg_train`, in Intel's scenes
    return bool(own) and own <= MASK_WORDS and not is_split_of_scenes


def _names_images(name: str) -> bool:
    own = set(words(name)) - set(SPLIT_WORDS) - {"bit", "original", "raw"}  # Cityscapes has `leftImg8bit`
    return bool(own) and own <= IMAGE_WORDS
