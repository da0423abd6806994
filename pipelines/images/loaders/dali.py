"""The DALI loader: one pipeline that decodes each image once and resizes a region of it for each view."""

from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np
import torch

from ....common.errors import import_extra
from ..boxes import batch_boxes
from ..decode import Jpeg
from ..pixels import RGB, Pixels
from ..plan import StepPlan
from ..views import Resolution
from .base import Crops, Loader

dali = import_extra("nvidia.dali", "pip install nvidia-dali-cuda130")


def define_pipeline(
    sizes: Sequence[int], encoded: bool, batch_size: int, threads: int, on_gpu: bool, gpu: int | None = None
) -> Any:
    """`on_gpu`, decoding is `mixed` and resizing runs there. Without `encoded`, the input is pixels."""
    pipeline = dali.Pipeline(batch_size, threads, device_id=gpu, prefetch_queue_depth=1)
    with pipeline:
        if encoded:
            files = dali.fn.external_source(name="pictures", dtype=dali.types.UINT8, ndim=1, no_copy=True)
            pictures = dali.fn.decoders.image(files, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True)
        else:
            pictures = dali.fn.external_source(name="pictures", device="gpu" if on_gpu else "cpu", layout="HWC")
        corners = dali.fn.external_source(
            name="corners", dtype=dali.types.FLOAT, ndim=3
        )  # (view, start or end, y or x)
        views = [
            dali.fn.resize(
                pictures,
                size=[size, size],
                roi_start=corners[view, 0],
                roi_end=corners[view, 1],
                antialias=True,
                interp_type=dali.types.INTERP_LINEAR,
            )
            for view, size in enumerate(sizes)
        ]
        pipeline.set_outputs(*views)
    return pipeline


def _as_file(picture: Jpeg | Pixels) -> Any:
    """A picture that we decoded goes through the same decoder, as an uncompressed PPM."""
    if isinstance(picture, Jpeg):
        return np.frombuffer(picture.data, np.uint8)
    return np.frombuffer(b"P6\n%d %d\n255\n" % picture.shape[1::-1] + picture.tobytes(), np.uint8)


class DaliLoader(Loader):
    _pipeline: Any

    def set_resolutions(self, resolutions: list[Resolution]) -> None:
        super().set_resolutions(resolutions)
        self._pipeline = None

    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        return map(self.delivered, self.in_background(self._make, plans))

    def _make(self, plan: StepPlan) -> Crops:
        try:
            return self._run(plan, trusted=True)
        except RuntimeError:
            # One bad file ruins the pipeline, unnamed. Our own decoder finds it, and a new pipeline takes over.
            self._pipeline = None
            return self._run(plan, trusted=False)

    def _run(self, plan: StepPlan, trusted: bool) -> Crops:
        ids, pictures = self.for_other_decoder(plan, trusted)
        boxes = batch_boxes(plan.rules, np.array([picture.shape[:2] for picture in pictures]))
        starts = boxes[..., 1::-1]
        encoded, on_gpu = self.reader.format == RGB, self.device.type == "cuda"
        if self._pipeline is None or self._pipeline.max_batch_size < len(ids):
            gpu = (self.device.index or 0) if on_gpu else None
            self._pipeline = define_pipeline(
                self.view_sizes.tolist(), encoded, len(ids), self.workers.threads, on_gpu, gpu
            )
        inputs = [_as_file(picture) for picture in pictures] if encoded else pictures
        self._pipeline.feed_input("pictures", inputs)
        self._pipeline.feed_input("corners", np.stack([starts, starts + boxes[..., :1:-1]], axis=2))
        outputs = self._pipeline.run()

        with torch.cuda.stream(self.copies):
            dtype = getattr(torch, self.reader.format.dtype.name)
            pixels = (
                [torch.empty(shape, dtype=dtype, device=self.device) for shape in self.crop_shapes(len(ids))]
                if on_gpu
                else self.blank(plan).pixels
            )
            for output, view in zip(outputs, (view for stack in pixels for view in stack), strict=True):
                stream = [c_void_p(self.copies.cuda_stream)] if self.copies else []
                output.copy_to_external(c_void_p(view.data_ptr()), *stream)  # returns once it is copied
        return Crops(plan, ids, boxes, pixels)
