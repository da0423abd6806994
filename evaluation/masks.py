"""Pictures with their segmentation masks."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..common.errors import UserError
from ..common.progress import say
from ..pipelines.images.sources.base import is_image_name
from ..pipelines.images.sources.folder import walk

NO_CLASS = 255


class Masked(NamedTuple):
    path: Path
    mask: Path


class UnreadableMask(UserError):
    pass


def subfolders(folder: Path) -> dict[str, Path]:
    """By their names in lower case."""
    return {child.name.lower(): child for child in folder.glob("*") if child.is_dir()}


def _by_stem(folder: Path) -> dict[PurePosixPath, Path]:
    return {PurePosixPath(name).with_suffix(""): folder / name for name in walk(str(folder), is_image_name)}


def find_masked(folder: Path) -> list[Masked]:
    """images/NAME.* with masks/NAME.*."""
    parts = subfolders(folder)
    if not {"images", "masks"} <= set(parts):
        raise UserError(f"{folder} must hold the folders images and masks.")
    images = _by_stem(parts["images"])
    masks = _by_stem(parts["masks"])
    missing = [path for stem, path in images.items() if stem not in masks]
    if missing:
        raise UserError(f"{len(missing)} image(s) have no mask of the same name, such as {missing[0]}.")
    if not images:
        raise UserError(f"{parts['images']} holds no images.")
    return [Masked(path, masks[stem]) for stem, path in images.items()]


def read_mask(path: Path) -> NDArray[np.int64]:
    try:
        with Image.open(path, formats=("PNG", "TIFF", "BMP", "GIF", "PPM")) as image:
            upright = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError) as error:  # Pillow raises the second for a broken PNG chunk
        raise UnreadableMask(f"{path} is not a readable mask. Masks need a lossless format, such as PNG.") from error
    mask = np.atleast_3d(np.asarray(upright))
    if upright.mode in ("LA", "RGBA"):
        mask = mask[..., :-1]
    if (mask != mask[..., :1]).any():  # grey that was saved as RGB is fine
        raise UserError(
            f"{path} is a colour picture. A mask holds a class number in each pixel, with {NO_CLASS} for none."
        )
    return mask[..., 0].astype(np.int64)


def with_readable_masks(pictures: list[Masked]) -> list[Masked]:
    readable = []
    faults = []
    for picture in pictures:
        try:
            read_mask(picture.mask)
            readable.append(picture)
        except UnreadableMask as fault:
            faults.append(fault)
    if not readable:
        raise faults[0]
    for each in faults:
        say(f"{each} It is left out, with its picture.")
    return readable


def class_values(train: list[Masked], val: list[Masked]) -> list[int]:
    """The values in the masks that are classes, rising. In black-and-white masks, white is a class."""
    sides = [{int(value) for each in side for value in np.unique(read_mask(each.mask))} for side in (train, val)]
    values = sides[0] | sides[1]
    if values != {0, NO_CLASS}:
        values.discard(NO_CLASS)
    for name, side in zip(("training", "validation"), sides, strict=True):
        if len(side & values) < 2:
            raise UserError(
                f"The {name} masks hold fewer than two classes. Number them 0, 1, 2, …; {NO_CLASS} means no class."
            )
    return sorted(values)
