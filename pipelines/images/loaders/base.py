"""What the loaders have in common: given the plan, each puts raw crops on the device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor

from ....common.buffers import Buffers
from ....common.devices import with_index
from ....common.settings import Settings, Share
from ....common.workers import Workers
from ..boxes import allowed_reduction
from ..plan import StepPlan
from ..reader import Reader
from ..views import Resolution
from .footprint import Footprint, estimate_footprint
from .threads import DecodingThreads

REDUCTIONS = (1, 2, 4, 8)  # at which a JPEG can be decoded


class Loading(Settings):
    threads: PositiveInt | None = None
    """Threads that read, decode and crop. By default, this process's share of the cores."""
    prefetch: PositiveInt = 2
    """Batches that are prepared ahead of the step."""
    resident: bool | None = None
    """Decode the set once and keep it on the device. By default, if it fits."""
    cache_gib: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The GiB of decoded images that a machine keeps of a set that is not resident. Null chooses, and 0 keeps none."""
    cache_folder: Path | None = None
    """A folder on a fast local disk in which to keep them. By default they are kept in host memory."""
    decoder: Literal["cpu", "nvimagecodec"] = "cpu"
    """What decodes JPEGs for the native loader."""
    full_scale: bool = False
    """Never decode a JPEG at a reduced scale."""
    max_bad_share: Share = 0.05
    """The share of unreadable files above which the run stops."""


@dataclass(frozen=True)
class Crops:
    plan: StepPlan
    ids: NDArray[np.int64]  # the plan's, with stand-ins for bad files
    boxes: NDArray[np.float32]  # (images, views, 4), in pixels of the upright, full-size picture
    sizes: NDArray[np.int64]  # (images, 2): that picture's height and width
    pixels: list[Tensor]  # one per resolution: (views, images, height, width, channels), uint8 or uint16


class Reserved(NamedTuple):
    """Bytes of memory. Where the device is the CPU, all of them count as the host's."""

    device: int
    host: int


class Loader(ABC):
    oversampling = 1  # a JPEG shrinks in its decoder only while its boxes keep this many times their views' pixels

    def __init__(self, reader: Reader, resolutions: list[Resolution], device: torch.device, settings: Loading) -> None:
        device = with_index(device)
        self.reader = reader
        self.device = device
        self.settings = settings
        self.set_resolutions(resolutions)
        self.workers = Workers(settings.threads)
        self.decoding_threads = DecodingThreads(self.workers)
        self.dtype: torch.dtype = getattr(torch, reader.format.dtype.name)
        self.side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers = Buffers(pinned=device.type == "cuda")

    @abstractmethod
    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]: ...

    def reserved_bytes(self, batch_size: int) -> Reserved:
        """An estimate of the most that this loader will hold, for batches of this size on this rank."""
        batch = sum(map(math.prod, self.crop_shapes(batch_size))) * self.dtype.itemsize
        device, host = self._reserved(batch_size, batch)
        return Reserved(0, device + host) if self.device.type == "cpu" else Reserved(device, host)

    @abstractmethod
    def _reserved(self, batch_size: int, batch_bytes: int) -> Reserved:
        """The same as if the device were a GPU, given the bytes of one batch's crops."""

    @property
    def footprint(self) -> Footprint:
        return estimate_footprint(self.reader, self.workers.threads)

    def set_resolutions(self, resolutions: list[Resolution]) -> None:
        """Not while crops are being made."""
        self.resolutions = resolutions
        self.view_shapes = np.array([each.shape for each in resolutions for _ in range(each.count)])

    def crop_shapes(self, images: int) -> list[tuple[int, ...]]:
        return [(each.count, images, *each.shape, self.reader.format.channels) for each in self.resolutions]

    def blank(self, plan: StepPlan) -> Crops:
        """Host buffers for one step, to be filled."""
        pixels = [self._buffers.take(shape, self.reader.format.dtype) for shape in self.crop_shapes(len(plan.ids))]
        boxes = np.empty((*plan.rules.shape[:2], 4), np.float32)
        return Crops(plan, plan.ids.copy(), boxes, np.empty((len(plan.ids), 2), np.int64), pixels)

    def blank_pixels_on_device(self, plan: StepPlan) -> list[Tensor]:
        if self.device.type == "cpu":
            return self.blank(plan).pixels
        return [torch.empty(shape, dtype=self.dtype, device=self.device) for shape in self.crop_shapes(len(plan.ids))]

    def reduction(self, boxes: NDArray[np.float32]) -> int:
        """The most by which a decoder may shrink a picture with these boxes."""
        if self.settings.full_scale:
            return 1
        allowed = allowed_reduction(boxes, self.view_shapes * self.oversampling)
        return max(each for each in REDUCTIONS if each <= max(allowed, 1))

    def bind_thread(self) -> None:
        """For each new thread that touches CUDA, which would otherwise open a context on GPU 0."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def send(self, crops: Crops) -> tuple[Crops, torch.cuda.Event | None]:
        """Start the copy on the side stream, beside the GPU's current step. The event marks this batch's end."""
        if self.side_stream is None:
            return replace(crops, pixels=[each.to(self.device) for each in crops.pixels]), None
        with torch.cuda.stream(self.side_stream):
            pixels = [each.to(self.device, non_blocking=True) for each in crops.pixels]
        return replace(crops, pixels=pixels), self.side_stream.record_event()

    def receive(self, crops: Crops, arrival: torch.cuda.Event | None) -> Crops:
        """Have the step's stream wait for this batch, and not for later ones on the side stream."""
        if arrival is not None:
            compute = torch.cuda.current_stream(self.device)
            compute.wait_event(arrival)
            for pixels in crops.pixels:
                pixels.record_stream(compute)
        return crops
