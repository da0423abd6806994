"""The native loader with a cache: a picture is read and decoded only if the cache lacks it."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from ....common.progress import say
from ..boxes import crop_boxes
from ..picture import Picture
from ..plan import StepPlan
from ..reader import Reader
from ..views import Resolution
from .base import Crops, Loading, Reserved
from .cache import PictureCache
from .cache_budget import CacheBudget
from .native import Decoded, NativeLoader


class CachingLoader(NativeLoader):
    def __init__(
        self,
        reader: Reader,
        resolutions: list[Resolution],
        device: torch.device,
        settings: Loading,
        budget: CacheBudget,
    ) -> None:
        super().__init__(reader, resolutions, device, settings)
        self._budget = budget
        self._cache: PictureCache | None = None
        self._has_started = False

    def _reserved(self, batch_size: int, batch_bytes: int) -> Reserved:
        device, host = super()._reserved(batch_size, batch_bytes)
        return Reserved(device, host + self._budget.memory_per_rank)

    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        if not self._has_started:  # not sooner, so that a run can plan its memory before
            self._has_started = True
            try:
                self._cache = PictureCache(self.reader, self._budget.capacity, self._budget.folder)
            except OSError as error:
                say(f"Decoded images cannot be cached ({error.strerror}). Each step decodes its own.")
        return super().crops(plans)

    def decoded(self, image: int, rules: NDArray[np.float32], data: bytes | None) -> tuple[int, Decoded]:
        if self._cache is None:
            return super().decoded(image, rules, data)
        size = self._cache.size(image)
        if size is not None:
            boxes = crop_boxes(rules, *size)
            cached = self._cache.get(image, self.reduction(boxes))
            if cached is not None:
                return image, Decoded(size, boxes, *cached)
        served, decoded = super().decoded(image, rules, data)
        if decoded.is_whole:
            self._cache.put(served, decoded.size, self.reduction(decoded.boxes), decoded.pixels, decoded.factor)
        return served, decoded

    def _wanted_part(self, picture: Picture, boxes: NDArray[np.float32], reduction: int) -> Picture:
        if self._cache is not None and self._cache.has_room(picture.height * picture.width // reduction**2):
            return picture
        return super()._wanted_part(picture, boxes, reduction)
