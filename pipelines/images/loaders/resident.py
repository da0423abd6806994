"""The resident path: a set that fits is decoded once into one flat buffer on the device, and cropped there."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....common.devices import to_device, uses_triton
from ..boxes import batch_boxes
from ..decode import Picture
from ..pixels import Pixels
from ..plan import StepPlan
from ..reader import Reader
from ..resize import cpu, portable
from ..views import Resolution
from .base import Crops, Loader, Loading

ABSENT = -1
IMAGES_AT_ONCE = 512


class StoreLoader(Loader):
    def crop_store(self, plan: StepPlan, ids: NDArray[np.int64], store: Tensor, layout: NDArray[np.int64]) -> Crops:
        """Cut a step's views from pictures that lie in `store`, each at its (offset, height, width)."""
        boxes = batch_boxes(plan.rules, layout[:, 1:])
        by_resolution = [np.ascontiguousarray(boxes[:, each.span]) for each in self.resolutions]
        if uses_triton(self.device):
            from ..resize import cuda

            where = to_device(layout, self.device)
            pixels = [store.new_empty(shape) for shape in self.crop_shapes(len(ids))]
            for own, out in zip(by_resolution, pixels, strict=True):
                cuda.resize_stored(store, where, to_device(own, self.device), out)
        elif self.device.type != "cpu":
            pixels = [store.new_empty(shape) for shape in self.crop_shapes(len(ids))]
            for own, out in zip(by_resolution, pixels, strict=True):
                portable.resize_stored(store, layout, own, out)
        else:
            pixels = self.blank(plan).pixels
            for own, out in zip(by_resolution, pixels, strict=True):
                self.workers.run(partial(cpu.resize_stored, store.numpy(), layout, own, out.numpy()), len(ids))
        return Crops(plan, ids, boxes, pixels)


class ResidentLoader(StoreLoader):
    """The first steps each decode their own images and a growing number of others, so that training starts at once.

    Decoding beside the steps would cost twice as much, in waits for the GIL. What overflows the budget is not kept.
    """

    def __init__(
        self,
        reader: Reader,
        resolutions: list[Resolution],
        device: torch.device,
        settings: Loading,
        expected_bytes: float,
        budget: float,
    ) -> None:
        super().__init__(reader, resolutions, device, settings)
        dtype, count = reader.format.dtype, len(reader.source)
        self._store = torch.empty(int(expected_bytes / dtype.itemsize), dtype=getattr(torch, dtype.name), device=device)
        self._next, self._used, self._most = 0, 0, budget / dtype.itemsize
        self._served, self._layout = np.empty(count, np.int64), np.full((count, 3), ABSENT)

    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        for plan in plans:
            self._decode_ahead()
            absent = np.unique(plan.ids[self._layout[plan.ids, 0] == ABSENT])
            end = self._add(absent)
            crops = self.crop_store(plan, self._served[plan.ids], self._store, self._layout[plan.ids])
            self._keep(absent, end)
            yield crops

    def _decode_ahead(self) -> None:
        start, stop = self._next, min(4 * self._next + 1, len(self._layout))
        for first in range(start, stop, IMAGES_AT_ONCE):
            absent = first + np.flatnonzero(self._layout[first : min(first + IMAGES_AT_ONCE, stop), 0] == ABSENT)
            if not self._keep(absent, self._add(absent)):
                stop = len(self._layout)
                break
        self._next = stop

    def _keep(self, images: NDArray[np.int64], end: int) -> bool:
        if fits := end <= self._most:
            self._used = end
        else:
            self._layout[images] = ABSENT
        return fits

    def _pixels(self, picture: Picture) -> Pixels:
        started = time.perf_counter()
        pixels, _ = picture.decode(self.reader.format)
        self.reader.seconds["decode"] += time.perf_counter() - started
        return pixels

    def _add(self, images: NDArray[np.int64]) -> int:
        """Decode pictures into the room after those that are kept, and give the place where they end."""
        if not len(images):
            return self._used

        def decode(first: int, stop: int) -> list[tuple[int, Pixels]]:
            return [self.reader.use(image, self._pixels) for image in images[first:stop].tolist()]

        served, pictures = zip(*chain(*self.workers.run(decode, len(images))), strict=True)
        offsets = self._used + np.cumsum([0, *(picture.size for picture in pictures)])
        if (end := int(offsets[-1])) > len(self._store):
            self._store = torch.cat([self._store, self._store.new_empty(end - len(self._store) + end // 8)])
        self._store[self._used : end] = to_device(np.concatenate(pictures, axis=None), self.device)
        self._served[images] = served
        self._layout[images] = np.c_[offsets[:-1], [picture.shape[:2] for picture in pictures]]
        return end
