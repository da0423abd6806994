"""`api.Augment`: the fused crop and colour kernels, for images that the user has decoded."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveFloat
from torch import Tensor

from ..common import collectives
from ..common.buffers import Buffers
from ..common.errors import UserError
from ..common.settings import Settings
from ..common.workers import Workers
from ..pipelines.images import augment
from ..pipelines.images.boxes import batch_boxes
from ..pipelines.images.pixels import PixelFormat
from ..pipelines.images.plan import plan_step
from ..pipelines.images.resize.stored import resize_stored
from ..pipelines.images.survey import Statistics
from ..pipelines.images.views import by_resolution
from ..pipelines.order import Order
from ..pipelines.randomness import Purpose, derived_seed
from .explain import validated
from .own_loop import Views, draws_from_torch, making_views, pipeline_settings

DEEP_WHITE = 2**16 - 1
RGBA_CHANNELS = 4
ROUNDING = 1e-3  # by which an earlier step, such as a resize, may have left [0, 1]


class BandStatistics(Settings):
    mean: tuple[float, ...]
    """Of each channel, on a scale from 0 to 1."""
    std: tuple[PositiveFloat, ...]
    """Their standard deviations, on the same scale."""


class Augment:
    """Makes the views of a `recipe`, or these `views`, from a batch of tensors, on the device that holds them.

    They are normalised by the `mean` and `std` in `normalise`, or by the recipe's. Otherwise they stay in [0, 1].
    """

    def __init__(
        self,
        recipe: str | Path | None = None,
        *,
        views: Views | None = None,
        normalise: Mapping[str, Sequence[float]] | None = None,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._pipeline = pipeline_settings(recipe, views, {} if image_size is None else {"image_size": image_size})
        self._normalise = validated(BandStatistics, normalise, "normalise.") if normalise else self._pipeline.normalise
        self._views = list(self._pipeline.views.values())
        self._resolutions = by_resolution(self._views)
        self._dtype = dtype
        self._calls = 0
        self._workers = Workers()
        self._buffers = Buffers()
        self._stages: dict[tuple[PixelFormat, torch.device], list[augment.Augment]] = {}

    def __call__(self, images: Tensor | Sequence[Tensor], seed: int | None = None) -> list[Tensor]:
        """A (images, channels, height, width) tensor for each view.

        `images` is one such tensor, or a list of (channels, height, width) of any sizes: uint8, uint16, or floats in
        [0, 1]. The same `seed` gives the same views. Without one they differ with each call, rank and loader worker.
        """
        store, sizes, pixel_format = _stored(images)
        if seed is None:
            seed = derived_seed(Purpose.VIEWS, torch.initial_seed(), collectives.rank(), self._calls)
            self._calls += 1
        order = Order(len(sizes), len(sizes), seed)
        plan = plan_step(order, self._views, 0, rgb=pixel_format.channels == 3)
        boxes = batch_boxes(plan.rules, sizes)
        lengths = sizes.prod(1) * pixel_format.channels
        layout = np.c_[lengths.cumsum() - lengths, sizes]

        views: list[Tensor] = []
        uses_kornia = draws_from_torch(self._pipeline)
        with making_views(store.device, restore_generators=uses_kornia):
            stages = self._stages_for(pixel_format, store.device)
            if uses_kornia:
                order.begin(0)
            for resolution, stage in zip(self._resolutions, stages, strict=True):
                shape = resolution.count, len(sizes), *resolution.shape, pixel_format.channels
                crops = self._buffers.take(shape, pixel_format.dtype) if store.is_cpu else store.new_empty(shape)
                resize_stored(store, layout, boxes[:, resolution.span], crops, self._workers)
                views += stage(crops, plan.colours[resolution.span]).split(len(sizes))
        return views

    def _stages_for(self, pixel_format: PixelFormat, device: torch.device) -> list[augment.Augment]:
        if (pixel_format, device) not in self._stages:
            arguments = pixel_format, self._statistics(pixel_format.channels), device, self._dtype
            stages = [augment.Augment(each, *arguments, self._pipeline.augment) for each in self._resolutions]
            self._stages[pixel_format, device] = stages
        return self._stages[pixel_format, device]

    def _statistics(self, channels: int) -> Statistics:
        if self._normalise is None:
            return Statistics((0.0,) * channels, (1.0,) * channels)
        if not len(self._normalise.mean) == len(self._normalise.std) == channels:
            raise UserError(f"These images have {channels} channels. `normalise` needs a mean and a std for each.")
        return Statistics(self._normalise.mean, self._normalise.std)


def _stored(images: Tensor | Sequence[Tensor]) -> tuple[Tensor, NDArray[np.int64], PixelFormat]:
    """All pixels in one flat tensor, as the kernels read them; each image's height and width; and their format."""
    batches = [images] if isinstance(images, Tensor) else [_as_batch(image) for image in images]
    if not batches or any(batch.ndim != 4 or not batch.numel() for batch in batches):
        raise UserError("Give a (images, channels, height, width) tensor, or a list of (channels, height, width).")
    if all(batch.shape[3] <= RGBA_CHANNELS < batch.shape[1] for batch in batches):
        raise UserError("These images seem to have their channels last. Give `images.movedim(-1, -3)`.")
    if len({(batch.shape[1], batch.dtype, batch.device) for batch in batches}) > 1:
        raise UserError("The images of a batch must have the same channels, dtype and device.")
    sizes = np.repeat([batch.shape[2:] for batch in batches], [len(batch) for batch in batches], axis=0)
    runs = [_as_levels(batch.detach()).permute(0, 2, 3, 1).contiguous().view(-1) for batch in batches]
    store = runs[0] if len(runs) == 1 else torch.cat(runs)
    return store, sizes, PixelFormat(batches[0].shape[1], 8 * store.dtype.itemsize)


def _as_batch(image: object) -> Tensor:
    if not isinstance(image, Tensor):
        raise UserError(f"Each image must be a (channels, height, width) tensor, not {type(image).__name__}.")
    return image[None]


def _as_levels(images: Tensor) -> Tensor:
    if images.dtype in (torch.uint8, torch.uint16):
        return images
    if not images.is_floating_point():
        raise UserError(f"Images must be uint8, uint16 or floats, not {images.dtype}.")
    least, most = (each.item() for each in images.aminmax())
    if not -ROUNDING <= least <= most <= 1 + ROUNDING:
        raise UserError(f"Float images must lie in [0, 1], not yet normalised. These go from {least:g} to {most:g}.")
    return images.float().clamp(0, 1).mul_(DEEP_WHITE).round_().to(torch.uint16)
