"""The resident path: a set that fits is decoded once into one flat buffer on the device, and cropped there."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...devices import to_device, uses_triton
from ..boxes import batch_boxes
from ..pixels import Pixels
from ..plan import StepPlan
from ..progress import Progress
from ..reader import Reader
from ..resize import cpu
from ..views import Resolution
from .base import Crops, Loader, Loading

IMAGES_PER_TASK = 256


class DoesNotFit(Exception):
    """The set is larger than its sample suggested."""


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
        else:
            pixels = self.blank(plan).pixels
            for own, out in zip(by_resolution, pixels, strict=True):
                self.workers.run(partial(cpu.resize_stored, store.numpy(), layout, own, out.numpy()), len(ids))
        return Crops(plan, ids, boxes, pixels)


class ResidentLoader(StoreLoader):
    def __init__(
        self, reader: Reader, resolutions: list[Resolution], device: torch.device, settings: Loading, budget: float
    ) -> None:
        super().__init__(reader, resolutions, device, settings)
        count = len(reader.source)
        self._served = np.empty(count, np.int64)
        self._layout = np.empty((count, 3), np.int64)
        parts, size = [], 0
        with Progress("decoding", count) as progress:
            for done, part in self.workers.map(self._decode_task, range(0, count, IMAGES_PER_TASK)):
                size += part.nbytes
                if size > budget:
                    raise DoesNotFit
                parts.append(torch.from_numpy(part).to(device))
                progress.update(done)
        self._store = torch.cat(parts)
        lengths = self._layout[:, 1] * self._layout[:, 2] * reader.format.channels
        self._layout[:, 0] = lengths.cumsum() - lengths

    def _decode_task(self, first: int) -> tuple[int, Pixels]:
        images = range(first, min(first + IMAGES_PER_TASK, len(self._served)))
        flat = []
        for image in images:
            self._served[image], (pixels, _) = self.reader.use(
                image, lambda picture: picture.decode(self.reader.format)
            )
            self._layout[image, 1:] = pixels.shape[:2]
            flat.append(pixels.reshape(-1))
        return images.stop, np.concatenate(flat)

    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        for plan in plans:
            yield self.crop_store(plan, self._served[plan.ids], self._store, self._layout[plan.ids])
