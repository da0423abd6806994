"""The evaluation view of one PIL image, for programs that load their own."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ...common.errors import UserError
from .boxes import crop_boxes
from .pixels import BadImage
from .preprocessing import Preprocessing
from .resize.cpu import resize_box
from .stored import Alpha, Stored


@dataclass(frozen=True)
class Transform:
    """From a PIL image to a normalised (channels, height, width) tensor. It can be pickled, as DataLoader needs."""

    preprocessing: Preprocessing

    def __call__(self, image: Image.Image) -> Tensor:
        if not isinstance(image, Image.Image):
            raise UserError(f"The transform takes a PIL image, and was given {type(image).__name__}.")
        preprocessing = self.preprocessing
        pixel_format = preprocessing.format
        try:
            pixels = pixel_format.conform(_stored(ImageOps.exif_transpose(image)))
        except BadImage as fault:
            raise UserError(f"The image does not suit these weights: {fault}.") from fault
        (box,) = crop_boxes(preprocessing.crop_rule()[None], *pixels.shape[:2])
        view = np.empty((*preprocessing.shape, pixel_format.channels), pixels.dtype)
        resize_box(pixels, box, view)
        statistics = preprocessing.statistics
        normalised = (view / pixel_format.white - statistics.mean) / statistics.std
        return torch.from_numpy(normalised).permute(2, 0, 1).float().contiguous()


def _stored(image: Image.Image) -> Stored:
    if image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
        return Stored(values.astype(values.dtype.newbyteorder("=")))
    if image.has_transparency_data:
        mode = "LA" if image.mode in ("L", "LA") else "RGBA"
        return Stored(np.array(image.convert(mode)), Alpha.OPACITY)
    mode = "L" if image.mode in ("1", "L") else "RGB"
    return Stored(np.atleast_3d(np.array(image.convert(mode))))
