"""The way from a source of images to batches: plan, loader, augmentation."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ...common.devices import to_device
from ...common.workers import Workers
from ..batch import Batch
from ..order import Order, Sweep
from .augment import Augment, Backend
from .colours import FLIP, TURNS, VERTICAL_FLIP
from .loaders import Crops, LoaderName, Loading, open_loader
from .plan import StepPlan, plan_step, plan_unaugmented
from .preprocessing import Preprocessing
from .reader import Reader
from .sources import Source
from .views import View, by_resolution

# A JPEG that shrinks in its decoder to near the view's size gives other features than one decoded whole.
EVALUATION_OVERSAMPLING = 4


class ImageFeed:
    def __init__(
        self,
        source: Source,
        views: Sequence[View],
        preprocessing: Preprocessing,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        loader: LoaderName = "auto",
        loading: Loading | None = None,
        backend: Backend = "fused",
        scratch: Path | None = None,
    ) -> None:
        loading = loading or Loading()
        pixel_format = preprocessing.format
        self.source = source
        self.preprocessing = preprocessing
        self.device = device
        self.reader = Reader(source, pixel_format, loading.max_bad_share)
        self._full_size = by_resolution(views)
        self._workers = Workers(loading.threads)
        self._augment_for = partial(
            Augment,
            pixel_format=pixel_format,
            statistics=preprocessing.statistics,
            device=device,
            dtype=dtype,
            backend=backend,
            workers=self._workers,
        )
        self.loader, self.choice = open_loader(loader, self.reader, self._full_size, device, loading, scratch)
        self.set_scale(1)

    def set_scale(self, scale: float) -> None:
        """Make the views from here on at this share of their size. Earlier iterators must have ended."""
        resolutions = [each.scaled(scale) for each in self._full_size]
        self.views = [view for each in resolutions for view in each.views]
        self._augments = [self._augment_for(each) for each in resolutions]
        self.loader.set_resolutions(resolutions)

    @classmethod
    def for_evaluation(
        cls,
        source: Source,
        preprocessing: Preprocessing,
        device: torch.device,
        threads: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "ImageFeed":
        """For `centres`. It never stops for bad files, and gives a deep set one value range."""
        loading = Loading(resident=False, threads=threads, max_bad_share=1.0)
        preprocessing = preprocessing.for_data(source)
        feed = cls(source, [View(size=preprocessing.shape)], preprocessing, device, dtype, loading=loading)
        if preprocessing.resizes_first:
            feed.loader.oversampling = EVALUATION_OVERSAMPLING
        return feed

    def reserved_bytes(self, images: int) -> int:
        """What batches of this many images take on the device: the loader's share, the views, and their making."""
        reserved = self.loader.reserved_bytes(images)
        loading = reserved.host if self.device.type == "cpu" else reserved.device
        return loading + sum(augment.reserved_bytes(images) for augment in self._augments)

    def batches(self, order: Order, steps: Iterable[int]) -> Iterator[Batch]:
        """Training batches. Torch's generator is reseeded before each, for Kornia's steps and for dropout."""
        return self.batches_of((self.plan(order, step) for step in steps), order.begin)

    def batches_of(self, plans: Iterable[StepPlan], begin: Callable[[int], int]) -> Iterator[Batch]:
        """`begin` is called with each step just before its views are made, and gives the batch's seed."""
        for crops in self.loader.crops(plans):
            yield self._batch(crops, crops.ids, begin(crops.plan.step))

    def sweep(self, order: Sweep, augmented: bool) -> Iterator[Batch]:
        """The whole set, for methods that cluster it. A stand-in comes under the id of the file it replaces."""
        steps = range(order.steps_per_epoch)
        if augmented:
            plans = (self.plan(order, step) for step in steps)
        else:
            rules = [self.preprocessing.crop_rule(view.shape) for view in self.views for _ in range(view.count)]
            plans = (plan_unaugmented(step, order.ids(step), rules) for step in steps)
        for crops in self.loader.crops(plans):
            yield self._batch(crops, crops.plan.ids, 0, extras=augmented)

    def centres(self, batch_size: int, ids: NDArray[np.int64]) -> Iterator[tuple[NDArray[np.bool_], Batch]]:
        """Unaugmented and in order, with a mask that is False where a stand-in took a bad file's place."""
        return self.centres_of(ids[start : start + batch_size] for start in range(0, len(ids), batch_size))

    def centres_of(self, batches: Iterable[NDArray[np.int64]]) -> Iterator[tuple[NDArray[np.bool_], Batch]]:
        """The same, given each batch's ids."""
        rules = [self.preprocessing.crop_rule()]
        for crops in self.loader.crops(plan_unaugmented(0, ids, rules) for ids in batches):
            yield crops.ids == crops.plan.ids, self._batch(crops, crops.ids, 0)

    def plan(self, order: Order, step: int) -> StepPlan:
        return plan_step(order, self.views, step, rgb=self.reader.format.channels == 3)

    def _batch(self, crops: Crops, ids: NDArray[np.int64], seed: int, extras: bool = True) -> Batch:
        started = time.perf_counter() - self._workers.queued_seconds
        stages = zip(self._augments, crops.pixels, self.loader.resolutions, strict=True)
        stacks = tuple(augment(pixels, crops.plan.colours[each.span], extras) for augment, pixels, each in stages)
        self.reader.seconds.add("augment", time.perf_counter() - self._workers.queued_seconds - started)
        sides = crops.sizes[:, [1, 0, 1, 0]].astype(np.float32)
        boxes = torch.from_numpy(crops.boxes.swapaxes(0, 1) / sides)
        rows = crops.plan.colours
        flips = torch.from_numpy(rows[..., FLIP] > 0)
        vertical_flips = torch.from_numpy(rows[..., VERTICAL_FLIP] > 0)
        turns = torch.from_numpy(rows[..., TURNS].astype(np.int64))
        return Batch(to_device(ids, self.device), stacks, seed, boxes, flips, vertical_flips, turns)
