"""Linear segmentation: a 1×1 convolution on a frozen feature map, scored by mean IoU."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..common.errors import UserError
from ..common.memory import spare_memory
from ..models.encoders.base import evaluating
from ..models.encoders.images import ImageEncoder
from . import intervals
from .dense import normalised, read_picture
from .features import pick_block
from .intervals import Result
from .masks import NO_CLASS, Masked, class_values, read_mask
from .supervised import fit, shuffled, zero_linear

IGNORED = -1  # in place of a class's position
BATCH = 4
RATE = 0.02
CACHE_SHARE = 0.5  # of the spare memory; pictures beyond it have their features computed again in each epoch
STANDARDISING_PICTURES = 16
Reading = Callable[[Masked], tuple[Tensor, Tensor]]


def overlaps(predicted: Tensor, truth: Tensor, classes: int) -> NDArray[np.int64]:
    """(2, classes): the pixels in each class's intersection and union, in one picture."""
    known = truth != IGNORED
    predicted = predicted[known]
    truth = truth[known]
    intersections = truth[predicted == truth].bincount(minlength=classes)
    unions = truth.bincount(minlength=classes) + predicted.bincount(minlength=classes) - intersections
    return torch.stack([intersections, unions]).cpu().numpy()


def intersection_over_union(pictures: NDArray[np.int64]) -> NDArray[np.float64]:
    """In percent, from the pictures' `overlaps`. NaN for a class that is neither present nor predicted."""
    intersections, unions = pictures.sum(0)
    return 100 * intersections / np.where(unions > 0, unions, np.nan)


def _scores(pictures: NDArray[np.int64], values: list[int]) -> Result:
    mean = intervals.bootstrap(lambda rows: float(np.nanmean(intersection_over_union(pictures[rows]))), len(pictures))
    by_value = dict(zip(values, intersection_over_union(pictures).tolist(), strict=True))
    # Class numbers are places in the list. Other values, such as white, follow one another.
    listed = range(values[-1] + 1) if values[-1] < NO_CLASS else values
    scores = [by_value.get(value, np.nan) for value in listed]
    return {**mean.named("miou"), "iou": [None if np.isnan(score) else score for score in scores]}


def _cached(read: Reading, room: float) -> Reading:
    """The first results are kept, until they fill `room` bytes. Each epoch reads all, so evicting would not help."""
    kept: dict[Masked, tuple[Tensor, Tensor]] = {}

    def remembered(example: Masked) -> tuple[Tensor, Tensor]:
        nonlocal room
        if example in kept:
            return kept[example]
        result = read(example)
        room -= sum(tensor.untyped_storage().nbytes() for tensor in result)
        if room >= 0:
            kept[example] = result
        return result

    return remembered


def segment(
    encoder: ImageEncoder,
    train: list[Masked],
    val: list[Masked],
    device: torch.device,
    epochs: int = 30,
    size: int = 512,
    block: int | None = None,
) -> Result:
    """Pictures keep their shape, and shrink until the shorter side is at most `size`."""
    values = class_values(train, val)
    backbone = encoder.backbone.to(device)

    def read(example: Masked) -> tuple[Tensor, Tensor]:
        """The feature map, with channels last, and the position of each pixel's class."""
        picture = read_picture(example.path, encoder, device)
        mask = read_mask(example.mask)
        if picture.shape[1:] != mask.shape:
            raise UserError(f"{example.mask} is not the same size as {example.path}.")
        scale = min(size / min(mask.shape), 1)
        with evaluating(backbone):
            maps = backbone.maps(normalised(picture, encoder, [round(side * scale) for side in mask.shape]))
        truth = np.where(np.isin(mask, values), np.searchsorted(values, mask), IGNORED)
        return pick_block(maps, block)[0].movedim(0, -1), torch.from_numpy(truth).to(device, torch.int16)

    remembered = _cached(read, CACHE_SHARE * spare_memory(device))
    sample = torch.cat([remembered(example)[0].flatten(0, 1) for example in train[:STANDARDISING_PICTURES]])
    mean = sample.mean(0)
    std = sample.std(0, correction=0) + 1e-2 * sample.std()
    head = zero_linear(len(mean), len(values), device)

    def logits(features: Tensor, shape: torch.Size) -> Tensor:
        coarse = head((features - mean) / std).movedim(-1, 0)
        return F.interpolate(coarse[None].contiguous(), shape, mode="bilinear")

    def loss(ids: NDArray[np.int64]) -> Tensor:
        examples = [remembered(train[index]) for index in ids]
        errors = [
            F.cross_entropy(logits(features, truth.shape), truth[None].long(), ignore_index=IGNORED, reduction="sum")
            for features, truth in examples
        ]
        return torch.stack(errors).sum() / sum(truth.numel() for _, truth in examples)

    steps = max(epochs * len(train) // BATCH, 1)
    fit(torch.optim.Adam(head.parameters(), RATE), loss, shuffled(len(train), BATCH, steps), steps, "segmenting")
    pictures = []
    with torch.no_grad():
        for features, truth in map(read, val):
            predicted = logits(features, truth.shape)[0].argmax(0)
            pictures.append(overlaps(predicted, truth.long(), len(values)))
    return _scores(np.stack(pictures), values)
