"""The DALI loader: one pipeline that decodes each image once and resizes a region of it for each view."""

import re
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ....common.errors import import_extra
from ..boxes import batch_boxes
from ..decode import Jpeg
from ..pixels import RGB, Pixels
from ..plan import StepPlan
from ..views import Resolution
from .base import Crops
from .library import DecoderFailed, LibraryLoader

dali = import_extra("nvidia.dali", "pip install nvidia-dali-cuda130")
# DALI raises RuntimeError for everything. These are the words of its allocator, of CUDA and of C++.
OUT_OF_MEMORY = re.compile("Can't allocate|out of memory|bad_alloc")


def define_pipeline(
    shapes: Sequence[Sequence[int]], encoded: bool, batch_size: int, threads: int, on_gpu: bool, gpu: int | None = None
) -> Any:
    """`on_gpu`, decoding is `mixed` and resizing runs there. Without `encoded`, the input is pixels."""
    pipeline = dali.Pipeline(batch_size, threads, device_id=gpu, prefetch_queue_depth=1)
    with pipeline:
        if encoded:
            files = dali.fn.external_source(name="pictures", dtype=dali.types.UINT8, ndim=1, no_copy=True)
            pictures = dali.fn.decoders.image(files, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True)
        else:
            pictures = dali.fn.external_source(name="pictures", device="gpu" if on_gpu else "cpu", layout="HWC")
        # Its axes are (view, start or end, y or x).
        corners = dali.fn.external_source(name="corners", dtype=dali.types.FLOAT, ndim=3)
        views = [
            dali.fn.resize(
                pictures,
                size=shape,
                roi_start=corners[view, 0],
                roi_end=corners[view, 1],
                antialias=True,
                interp_type=dali.types.INTERP_LINEAR,
            )
            for view, shape in enumerate(shapes)
        ]
        pipeline.set_outputs(*views)
    return pipeline


def _as_file(picture: Jpeg | Pixels) -> Any:
    """A picture that we decoded goes through the same decoder, as an uncompressed PPM."""
    if isinstance(picture, Jpeg):
        return np.frombuffer(picture.data, np.uint8)
    return np.frombuffer(b"P6\n%d %d\n255\n" % picture.shape[1::-1] + picture.tobytes(), np.uint8)


class DaliLoader(LibraryLoader):
    library = "DALI"
    _pipeline: Any

    def set_resolutions(self, resolutions: list[Resolution]) -> None:
        super().set_resolutions(resolutions)
        self._pipeline = None

    def decode_and_crop(self, plan: StepPlan, ids: NDArray[np.int64], pictures: list[Jpeg | Pixels]) -> Crops:
        sizes = np.array([picture.shape[:2] for picture in pictures])
        boxes = batch_boxes(plan.rules, sizes)
        outputs = self._run(pictures, boxes)
        pixels = self.blank_pixels_on_device(plan)
        for output, view in zip(outputs, (view for stack in pixels for view in stack), strict=True):
            target = c_void_p(view.data_ptr())
            if self.side_stream is None:
                output.copy_to_external(target)
            else:
                output.copy_to_external(target, c_void_p(self.side_stream.cuda_stream), non_blocking=True)
        return Crops(plan, ids, boxes, sizes, pixels)

    def _run(self, pictures: list[Jpeg | Pixels], boxes: NDArray[np.float32]) -> Any:
        encoded = self.reader.format == RGB
        if self._pipeline is None or self._pipeline.max_batch_size < len(pictures):
            on_gpu = self.device.type == "cuda"
            shapes = self.view_shapes.tolist()
            gpu = self.device.index if on_gpu else None
            self._pipeline = define_pipeline(shapes, encoded, len(pictures), self.workers.threads, on_gpu, gpu)
        inputs = [_as_file(picture) for picture in pictures] if encoded else pictures
        starts = boxes[..., [1, 0]]
        ends = starts + boxes[..., [3, 2]]
        self._pipeline.feed_input("pictures", inputs)
        self._pipeline.feed_input("corners", np.ascontiguousarray(np.stack([starts, ends], axis=2)))
        try:
            return self._pipeline.run()
        except RuntimeError as error:
            self._pipeline = None  # any failure ruins it
            if OUT_OF_MEMORY.search(str(error)):
                raise torch.OutOfMemoryError(f"DALI ran out of memory: {error}") from error
            raise DecoderFailed(str(error)) from error
