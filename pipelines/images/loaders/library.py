"""Loaders that hand whole batches of JPEGs to another library's decoder."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ....common.progress import say
from ....common.workers import started_ahead
from ..decode import Jpeg
from ..picture import Picture
from ..pixels import RGB, Pixels
from ..plan import StepPlan
from ..reader import Reader
from ..views import Resolution
from .base import Crops, Loader, Loading, Reserved

PendingReads = list[Future[list[tuple[int, Jpeg | Pixels]]]]  # the id that serves each place, and its picture


class DecoderFailed(Exception):
    """The library could not decode a batch. It does not say which file is to blame."""


class LibraryLoader(Loader):
    """Three batches are under way at once: the workers read one, a thread decodes one, and the step takes one."""

    library: str

    def __init__(self, reader: Reader, resolutions: list[Resolution], device: torch.device, settings: Loading) -> None:
        super().__init__(reader, resolutions, device, settings)
        self._decoding = ThreadPoolExecutor(1, thread_name_prefix="viewmill-batches")
        self._has_warned = False

    @abstractmethod
    def decode_and_crop(self, plan: StepPlan, ids: NDArray[np.int64], pictures: list[Jpeg | Pixels]) -> Crops:
        """Runs in the decoding thread, on the side stream. May raise DecoderFailed."""

    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        for job in started_ahead(map(self._start, plans), self.settings.prefetch):
            yield self.receive(*job[-1].result())

    def _reserved(self, batch_size: int, batch_bytes: int) -> Reserved:
        in_flight = self.settings.prefetch + 2
        decoded = batch_size * self.footprint.mean + self.footprint.largest
        # The library's working space is taken as one more decoded batch. Files that it cannot take wait decoded.
        return Reserved(in_flight * batch_bytes + 2 * decoded, in_flight * decoded)

    def _start(self, plan: StepPlan) -> list[Future[Any]]:
        reading = self._read(plan, keep_encoded=self.reader.format == RGB)
        return [*reading, self._decoding.submit(self._make, plan, reading)]

    def _read(self, plan: StepPlan, keep_encoded: bool) -> PendingReads:
        def prepare(picture: Picture) -> Jpeg | Pixels:
            if keep_encoded and isinstance(picture, Jpeg) and picture.is_plain:
                return picture
            return picture.decode(self.reader.format)[0]

        def read_range(first: int, stop: int) -> list[tuple[int, Jpeg | Pixels]]:
            return [self.reader.use(image, prepare) for image in plan.ids[first:stop].tolist()]

        return self.workers.start(read_range, len(plan.ids))

    def _make(self, plan: StepPlan, reading: PendingReads) -> tuple[Crops, torch.cuda.Event | None]:
        self.bind_thread()
        ids, pictures = _gathered(reading)
        with torch.cuda.stream(self.side_stream):
            try:
                crops = self.decode_and_crop(plan, ids, pictures)
            except DecoderFailed as failure:
                # Our own decoder names a bad file, and gives it a stand-in.
                served, pictures = _gathered(self._read(plan, keep_encoded=False))
                if np.array_equal(served, ids):
                    self._warn(failure)
                crops = self.decode_and_crop(plan, served, pictures)
        return self.send(crops)

    def _warn(self, failure: DecoderFailed) -> None:
        if not self._has_warned:
            self._has_warned = True
            say(f"{self.library} failed on sound files. Such batches are decoded on the CPU, more slowly: {failure}")


def _gathered(reading: PendingReads) -> tuple[NDArray[np.int64], list[Jpeg | Pixels]]:
    entries = [entry for future in reading for entry in future.result()]
    return np.array([image for image, _ in entries]), [picture for _, picture in entries]
