"""What the loaders have in common: given the plan, each puts raw crops on the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor

from ....common.buffers import Buffers
from ....common.settings import Settings, Share
from ....common.workers import Workers, started_ahead
from ..boxes import allowed_reduction
from ..decode import Jpeg, Picture
from ..pixels import RGB, Pixels
from ..plan import StepPlan
from ..reader import Reader
from ..views import Resolution

Result = TypeVar("Result")


class Loading(Settings):
    threads: PositiveInt | None = None  # default: this process's share of the cores
    prefetch: PositiveInt = 2  # batches
    resident: bool | None = None  # hold the decoded set on the device; default: if it fits
    decoder: Literal["cpu", "nvimagecodec"] = "cpu"  # of the native loader
    full_scale: bool = False  # never decode a JPEG at reduced scale
    max_bad_share: Share = 0.05


@dataclass(frozen=True)
class Crops:
    plan: StepPlan
    ids: NDArray[np.int64]  # the plan's, with stand-ins for bad files
    boxes: NDArray[np.float32]  # (images, views, 4), in pixels of the upright, full-size picture
    pixels: list[Tensor]  # one per resolution: (views, images, size, size, channels), uint8 or uint16


class Loader(ABC):
    def __init__(self, reader: Reader, resolutions: list[Resolution], device: torch.device, settings: Loading) -> None:
        self.reader, self.device, self.settings = reader, device, settings
        self.set_resolutions(resolutions)
        self.workers = Workers(settings.threads)
        self._buffers = Buffers(pinned=device.type == "cuda")
        self._background = ThreadPoolExecutor(1, thread_name_prefix="viewmill-batches")
        self.copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    @abstractmethod
    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]: ...

    def set_resolutions(self, resolutions: list[Resolution]) -> None:
        """Not while crops are being made."""
        self.resolutions = resolutions
        self.view_sizes = np.repeat([each.size for each in resolutions], [each.count for each in resolutions])

    def crop_shapes(self, images: int) -> list[tuple[int, ...]]:
        return [(each.count, images, each.size, each.size, self.reader.format.channels) for each in self.resolutions]

    def blank(self, plan: StepPlan) -> Crops:
        """Host buffers for one step, to be filled."""
        pixels = [self._buffers.take(shape, self.reader.format.dtype) for shape in self.crop_shapes(len(plan.ids))]
        return Crops(plan, plan.ids.copy(), np.empty((*plan.rules.shape[:2], 4), np.float32), pixels)

    def for_other_decoder(self, plan: StepPlan, trusted: bool) -> tuple[NDArray[np.int64], list[Jpeg | Pixels]]:
        """The ids that serve, and each picture: still encoded if it is `trusted` to another library, else decoded."""
        wanted = self.reader.format

        def prepare(picture: Picture) -> Jpeg | Pixels:
            plain = trusted and wanted == RGB and isinstance(picture, Jpeg) and picture.is_plain
            return cast(Jpeg, picture) if plain else picture.decode(wanted)[0]

        def prepare_range(first: int, stop: int) -> list[tuple[int, Jpeg | Pixels]]:
            return [self.reader.use(image, prepare) for image in plan.ids[first:stop].tolist()]

        ids, pictures = zip(*chain(*self.workers.run(prepare_range, len(plan.ids))), strict=True)
        return np.array(ids), list(pictures)

    def in_background(self, make: Callable[[StepPlan], Result], plans: Iterable[StepPlan]) -> Iterator[Result]:
        """Run a library that takes a whole batch in a thread of its own, ahead of the steps."""
        jobs = ([self._background.submit(make, plan)] for plan in plans)
        for (future,) in started_ahead(jobs, self.settings.prefetch):
            yield future.result()

    def reduction(self, boxes: NDArray[np.float32]) -> float:
        return 1 if self.settings.full_scale else allowed_reduction(boxes, self.view_sizes)

    def delivered(self, crops: Crops) -> Crops:
        """Copy on a side stream, so that the transfer overlaps the step that the GPU is still running."""
        if self.copies is None:
            return replace(crops, pixels=[pixels.to(self.device) for pixels in crops.pixels])
        with torch.cuda.stream(self.copies):
            copied = [pixels.to(self.device, non_blocking=True) for pixels in crops.pixels]
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self.copies)
        for pixels in copied:
            pixels.record_stream(compute)
        return replace(crops, pixels=copied)
