"""The resident path: a set that fits is decoded once into one flat buffer on the device, and cropped there."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from ....common.progress import say
from ..picture import Picture
from ..pixels import Pixels
from ..plan import StepPlan
from ..reader import Reader
from ..views import Resolution
from .base import Crops, Loader, Loading, Reserved
from .native import NativeLoader
from .store import crop_store

ABSENT = -1
HEADROOM = 1.25  # the set's size is an estimate
BYTES_AT_ONCE = 2**20  # that each thread decodes before they are moved to the store


class ResidentLoader(Loader):
    """The first steps each decode their own images and a growing number of others, so that training starts at once.

    Decoding beside the steps would cost twice as much, in waits for the GIL. The store never grows: a set that
    turns out too large for it is streamed from then on, with the same crops.
    """

    def __init__(
        self, reader: Reader, resolutions: list[Resolution], device: torch.device, settings: Loading, budget: float
    ) -> None:
        super().__init__(reader, resolutions, device, settings)
        self._decoding_bytes = self.workers.threads * (BYTES_AT_ONCE + self.footprint.largest)
        room = budget - self._decoding_bytes if device.type == "cpu" else budget
        self.fits = self.footprint.total <= room
        self._store_bytes = int(min(HEADROOM * self.footprint.total, room))
        self._store = torch.empty(0)  # made at the first step, so that a run can plan its memory before
        self._used = 0  # values of the store
        self._decoded_until = 0  # every image before this one is in the store
        self._served = np.empty(len(reader.source), np.int64)
        self._layout = np.full((len(reader.source), 3), ABSENT)
        self._overflowed = False

    def _reserved(self, batch_size: int, batch_bytes: int) -> Reserved:
        return Reserved(self._store_bytes + 2 * batch_bytes, self._decoding_bytes)

    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        remaining = iter(plans)
        for plan in remaining:
            ahead = np.arange(self._decoded_until, min(4 * self._decoded_until + 1, len(self._layout)))
            self._add(np.r_[plan.ids, ahead])
            self._decoded_until += len(ahead)
            if self._overflowed:
                settings = self.settings.model_copy(update={"full_scale": True})
                streaming = NativeLoader(self.reader, self.resolutions, self.device, settings)
                yield from streaming.crops(chain([plan], remaining))
                return
            yield crop_store(self, plan, self._served[plan.ids], self._store, self._layout[plan.ids])

    def _add(self, images: NDArray[np.int64]) -> None:
        """Put those of these images in the store that are not there yet."""
        waiting = deque(np.unique(images[self._layout[images, 0] == ABSENT]).tolist())
        while waiting and not self._overflowed:
            self._append(self._decode_in_threads(waiting))

    def _decode_in_threads(self, waiting: deque[int]) -> list[tuple[int, int, Pixels]]:
        workers = self.decoding_threads.current
        started = time.perf_counter()
        decoded = list(chain(*workers.run(lambda *_: self._decode_some(waiting), len(waiting))))
        area = sum(pixels.size for _, _, pixels in decoded) // self.reader.format.channels
        self.decoding_threads.record(workers, len(decoded), area, time.perf_counter() - started)
        return decoded

    def _decode_some(self, waiting: deque[int]) -> list[tuple[int, int, Pixels]]:
        """One thread's turn: each image that it took, the image that served, and the pixels."""
        decoded = []
        size = 0
        while size < BYTES_AT_ONCE:
            try:
                image = waiting.popleft()
            except IndexError:  # the threads have emptied the queue
                break
            served, pixels = self.reader.use(image, self._pixels)
            decoded.append((image, served, pixels))
            size += pixels.nbytes
        return decoded

    def _pixels(self, picture: Picture) -> Pixels:
        started = time.perf_counter()
        pixels, _ = picture.decode(self.reader.format)
        self.reader.seconds.add("decode", time.perf_counter() - started)
        return pixels

    def _append(self, decoded: list[tuple[int, int, Pixels]]) -> None:
        if not self._used:
            self._store = torch.empty(self._store_bytes // self.dtype.itemsize, dtype=self.dtype, device=self.device)
        images, served, pictures = map(list, zip(*decoded, strict=True))
        offsets = self._used + np.cumsum([0, *(picture.size for picture in pictures)])
        end = int(offsets[-1])
        if end > len(self._store):
            say(f"The decoded set outgrew its {self._store_bytes / 2**20:,.0f} MiB. Each step now decodes its images.")
            self._overflowed = True
            self._store = torch.empty(0)
            return
        room = self._store[self._used : end]
        if self.device.type == "cpu":
            np.concatenate(pictures, axis=None, out=room.numpy())
        else:
            room.copy_(torch.from_numpy(np.concatenate(pictures, axis=None)))
        self._used = end
        self._served[images] = served
        self._layout[images] = np.c_[offsets[:-1], [picture.shape[:2] for picture in pictures]]
