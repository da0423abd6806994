"""The native loader: threads decode each image once and cut all its views into the batch's buffers."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....common.workers import Workers, started_ahead
from ..boxes import crop_boxes, rows_needed
from ..picture import Picture
from ..pixels import Pixels
from ..plan import StepPlan
from ..resize.cpu import resize_views
from .base import Crops, Loader, Reserved


class Decoded(NamedTuple):
    size: tuple[int, int]  # the full height and width
    boxes: NDArray[np.float32]  # at that size
    pixels: Pixels
    factor: int  # by which the pixels are smaller
    is_whole: bool = True  # if not, the pixels end below the lowest box


class NativeLoader(Loader):
    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        for job in started_ahead(map(self.start, plans), self.settings.prefetch):
            yield self.receive(*self.send(finished(job)))

    def _reserved(self, batch_size: int, batch_bytes: int) -> Reserved:
        decoding = self.workers.threads * self.footprint.largest
        return Reserved(2 * batch_bytes, (self.settings.prefetch + 1) * batch_bytes + decoding)

    def start(self, plan: StepPlan, files: Sequence[bytes] | None = None) -> list[Future[Crops]]:
        workers = self.decoding_threads.current
        return workers.start(partial(self._fill, workers, self.blank(plan), files), len(plan.ids))

    def _fill(self, workers: Workers, crops: Crops, files: Sequence[bytes] | None, first: int, stop: int) -> Crops:
        task_started = time.perf_counter()
        targets = [(each.span, pixels.numpy()) for each, pixels in zip(self.resolutions, crops.pixels, strict=True)]
        for place in range(first, stop):
            data = files[place] if files else None
            served, decoded = self.decoded(int(crops.plan.ids[place]), crops.plan.rules[place], data)
            size, boxes, pixels, factor, _ = decoded
            crops.ids[place] = served
            crops.boxes[place] = boxes
            crops.sizes[place] = size
            started = time.perf_counter()
            for span, target in targets:
                resize_views(pixels, boxes[span] / factor if factor > 1 else boxes[span], target, place)
            self.reader.seconds.add("crop", time.perf_counter() - started)
        area = int(crops.sizes[first:stop].prod(1).sum())
        self.decoding_threads.record(workers, stop - first, area, time.perf_counter() - task_started)
        return crops

    def decoded(self, image: int, rules: NDArray[np.float32], data: bytes | None) -> tuple[int, Decoded]:
        """The id that serves for the image, and its picture, as small as its boxes allow."""
        return self.reader.use(image, partial(self._decode, rules), data)

    def _decode(self, rules: NDArray[np.float32], picture: Picture) -> Decoded:
        started = time.perf_counter()
        boxes = crop_boxes(rules, picture.height, picture.width)
        reduction = self.reduction(boxes)
        part = self._wanted_part(picture, boxes, reduction)
        pixels, factor = part.decode(self.reader.format, reduction)
        self.reader.seconds.add("decode", time.perf_counter() - started)
        return Decoded((picture.height, picture.width), boxes, pixels, factor, part is picture)

    def _wanted_part(self, picture: Picture, boxes: NDArray[np.float32], reduction: int) -> Picture:
        return picture.upper_part(rows_needed(boxes, self.view_shapes, reduction))


def finished(job: list[Future[Crops]]) -> Crops:
    """The crops that all of a job's tasks have filled between them."""
    for future in job:
        crops = future.result()
    return crops
