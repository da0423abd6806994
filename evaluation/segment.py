"""Linear segmentation: a 1×1 convolution on a frozen feature map, scored by mean IoU."""

from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from ..common.errors import UserError
from ..models.encoders.base import evaluating
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.sources.base import is_image_name
from ..pipelines.images.sources.folder import walk
from .dense import normalised, read_picture
from .features import pick_block
from .supervised import fit, shuffled, zero_linear

IGNORED = 255
BATCH, RATE = 4, 0.02
CACHED_PICTURES = 256  # larger sets have their features computed again in each epoch
Pairs = list[tuple[Path, Path]]


def find_pairs(folder: Path) -> Pairs:
    """images/NAME.* with masks/NAME.*."""
    parts = {child.name.lower(): child for child in folder.glob("*") if child.is_dir()}
    if not {"images", "masks"} <= set(parts):
        raise UserError(f"{folder} must hold the folders images and masks.")
    images, masks = (
        {PurePosixPath(name).with_suffix(""): parts[part] / name for name in walk(str(parts[part]), is_image_name)}
        for part in ("images", "masks")
    )
    if missing := [path for key, path in images.items() if key not in masks]:
        raise UserError(f"{len(missing)} image(s) have no mask of the same name, such as {missing[0]}.")
    if not images:
        raise UserError(f"{parts['images']} holds no images.")
    return [(path, masks[key]) for key, path in images.items()]


def read_mask(path: Path) -> Tensor:
    try:
        with Image.open(path, formats=("PNG", "TIFF", "BMP", "GIF", "PPM")) as image:
            mask = np.asarray(ImageOps.exif_transpose(image))
    except OSError as error:
        raise UserError(f"{path} is not a readable mask. Masks need a lossless format, such as PNG.") from error
    if mask.ndim != 2:
        raise UserError(
            f"{path} is a colour picture. A mask holds a class number in each pixel, with {IGNORED} for none."
        )
    return torch.from_numpy(mask.astype(np.int64))


def intersection_over_union(confusion: Tensor) -> Tensor:
    """NaN for a class that is neither present nor predicted."""
    hits = confusion.diagonal()
    return hits / (confusion.sum(0) + confusion.sum(1) - hits)


def segment(
    encoder: ImageEncoder,
    train: Pairs,
    val: Pairs,
    device: torch.device,
    epochs: int = 30,
    size: int = 512,
    block: int | None = None,
) -> dict[str, Any]:
    """Pictures keep their shape, and shrink until the shorter side is at most `size`."""
    present = torch.cat([read_mask(mask).unique() for _, mask in train + val]).unique()
    classes = int(present[present != IGNORED].max()) + 1 if (present != IGNORED).any() else 0
    if classes < 2:
        raise UserError(f"The masks hold fewer than two classes. Number them 0, 1, 2, …; {IGNORED} means no class.")
    backbone = encoder.backbone.to(device)

    def read(image: Path, mask_path: Path) -> tuple[Tensor, Tensor]:
        picture, mask = read_picture(image, encoder, device), read_mask(mask_path).to(device)
        if picture.shape[1:] != mask.shape:
            raise UserError(f"{mask_path} is not the same size as {image}.")
        scale = min(size / min(mask.shape), 1)
        with evaluating(backbone):
            maps = backbone.maps(normalised(picture, encoder, (round(side * scale) for side in mask.shape)))
        return pick_block(maps, block)[0].movedim(0, -1), mask.short()

    remembered = cache(read) if len(train) <= CACHED_PICTURES else read
    sample = torch.cat([remembered(*pair)[0].flatten(0, 1) for pair in train[:16]])
    mean, std = sample.mean(0), sample.std(0, correction=0) + 1e-2 * sample.std()
    head = zero_linear(len(mean), classes, device)

    def logits(features: Tensor, mask: Tensor) -> Tensor:
        return F.interpolate(
            head((features - mean) / std).movedim(-1, 0)[None].contiguous(), mask.shape, mode="bilinear"
        )

    def loss(ids: Any) -> Tensor:
        examples = [remembered(*train[index]) for index in ids]
        errors = [
            F.cross_entropy(logits(*each), each[1][None].long(), ignore_index=IGNORED, reduction="sum")
            for each in examples
        ]
        return torch.stack(errors).sum() / sum(mask.numel() for _, mask in examples)

    steps = max(epochs * len(train) // BATCH, 1)
    fit(torch.optim.Adam(head.parameters(), RATE), loss, shuffled(len(train), BATCH, steps), steps, "segmenting")
    confusion = torch.zeros(classes * classes, dtype=torch.float64, device=device)
    with torch.no_grad():
        for features, mask in (read(*pair) for pair in val):
            cells = mask.long() * classes + logits(features, mask)[0].argmax(0)
            confusion += cells[mask != IGNORED].bincount(minlength=classes * classes)
    scores = 100 * intersection_over_union(confusion.view(classes, classes))
    return {"miou": scores.nanmean().item(), "iou": [None if score.isnan() else score.item() for score in scores]}
