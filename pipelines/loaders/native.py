"""The native loader: threads decode each image once and cut all its views into the batch's buffers."""

import time
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..boxes import crop_boxes
from ..decode import Picture
from ..pixels import Pixels
from ..plan import StepPlan
from ..resize.cpu import resize_views
from ..workers import started_ahead
from .base import Crops, Loader


class NativeLoader(Loader):
    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        batches = map(self.blank, plans)
        jobs = (self.workers.start(partial(self._fill_range, crops), len(crops.ids)) for crops in batches)
        for job in started_ahead(jobs, self.settings.prefetch):
            crops, *_ = [future.result() for future in job]
            yield self.delivered(crops)

    def _fill_range(self, crops: Crops, first: int, stop: int) -> Crops:
        self.fill(crops, range(first, stop))
        return crops

    def fill(self, crops: Crops, places: Iterable[int]) -> None:
        targets = [
            (each.span, pixels.numpy()) for each, pixels in zip(self.resolutions, crops.pixels, strict=True)
        ]
        for place in places:
            decode = partial(self._decode, crops.plan.rules[place])
            crops.ids[place], (boxes, pixels, factor) = self.reader.use(int(crops.plan.ids[place]), decode)
            crops.boxes[place] = boxes
            started = time.perf_counter()
            for span, target in targets:
                resize_views(pixels, boxes[span] / factor if factor > 1 else boxes[span], target, place)
            self.reader.seconds["crop"] += time.perf_counter() - started

    def _decode(
        self, rules: NDArray[np.float32], picture: Picture
    ) -> tuple[NDArray[np.float32], Pixels, int]:
        started = time.perf_counter()
        boxes = crop_boxes(rules, picture.height, picture.width)
        pixels, factor = picture.decode(self.reader.format, self.reduction(boxes))
        self.reader.seconds["decode"] += time.perf_counter() - started
        return boxes, pixels, factor
