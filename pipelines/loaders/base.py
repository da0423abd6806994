"""What the loaders have in common: given the plan, each puts raw crops on the device."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor

from ...settings import Settings, Share
from ..boxes import allowed_reduction
from ..plan import StepPlan
from ..reader import Reader
from ..views import Resolution
from ..workers import Buffers, Workers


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
    def __init__(
        self, reader: Reader, resolutions: list[Resolution], device: torch.device, settings: Loading
    ) -> None:
        self.reader, self.resolutions, self.device, self.settings = reader, resolutions, device, settings
        self.workers = Workers(settings.threads)
        self.view_sizes = np.repeat([each.size for each in resolutions], [each.count for each in resolutions])
        self._buffers = Buffers(pinned=device.type == "cuda")
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    @abstractmethod
    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]: ...

    def crop_shapes(self, images: int) -> list[tuple[int, ...]]:
        return [
            (each.count, images, each.size, each.size, self.reader.format.channels)
            for each in self.resolutions
        ]

    def blank(self, plan: StepPlan) -> Crops:
        """Host buffers for one step, to be filled."""
        pixels = [
            self._buffers.take(shape, self.reader.format.dtype) for shape in self.crop_shapes(len(plan.ids))
        ]
        return Crops(plan, plan.ids.copy(), np.empty((*plan.rules.shape[:2], 4), np.float32), pixels)

    def reduction(self, boxes: NDArray[np.float32]) -> float:
        return 1 if self.settings.full_scale else allowed_reduction(boxes, self.view_sizes)

    def delivered(self, crops: Crops) -> Crops:
        """Copy on a side stream, so that the transfer overlaps the step that the GPU is still running."""
        if self._copies is None:
            return replace(crops, pixels=[pixels.to(self.device) for pixels in crops.pixels])
        with torch.cuda.stream(self._copies):
            copied = [pixels.to(self.device, non_blocking=True) for pixels in crops.pixels]
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._copies)
        for pixels in copied:
            pixels.record_stream(compute)
        return replace(crops, pixels=copied)
