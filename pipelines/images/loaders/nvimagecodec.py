"""The native loader with JPEGs decoded on the GPU by nvImageCodec, and cropped there as a resident set is."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....common.devices import to_device
from ....common.errors import import_extra
from ..decode import Jpeg
from ..pixels import Pixels
from ..plan import StepPlan
from .base import Crops
from .library import DecoderFailed, LibraryLoader
from .store import crop_store

nvimgcodec = import_extra("nvidia.nvimgcodec", "pip install 'nvidia-nvimgcodec-cu13[nvjpeg]'")
CPU_ONLY = -99999  # NVIMGCODEC_DEVICE_CPU_ONLY, which the Python module does not export


class NvImageCodecLoader(LibraryLoader):
    library = "nvImageCodec"

    @cached_property
    def _decoder(self) -> Any:
        if self.device.type == "cuda":
            return nvimgcodec.Decoder(self.device.index, self.workers.threads, options=":fancy_upsampling=1")
        backend = nvimgcodec.Backend(nvimgcodec.BackendKind.CPU_ONLY)
        return nvimgcodec.Decoder(CPU_ONLY, max(self.workers.threads - 1, 1), [backend])

    def decode_and_crop(self, plan: StepPlan, ids: NDArray[np.int64], pictures: list[Jpeg | Pixels]) -> Crops:
        shapes = [(*picture.shape[:2], self.reader.format.channels) for picture in pictures]
        lengths = [math.prod(shape) for shape in shapes]
        store = torch.empty(sum(lengths), dtype=self.dtype, device=self.device)
        files = []
        targets = []
        for picture, shape, room in zip(pictures, shapes, store.split(lengths), strict=True):
            if isinstance(picture, Jpeg):
                files.append(picture.data)
                targets.append(room.view(shape))
            else:
                room.copy_(to_device(picture.flatten(), self.device))
        if files:
            self._decode_into(files, targets)
        offsets = np.cumsum(lengths) - lengths
        return crop_store(self, plan, ids, store, np.c_[offsets, [shape[:2] for shape in shapes]])

    def _decode_into(self, files: list[bytes], targets: list[Tensor]) -> None:
        """The library writes straight into the store, so it allocates no picture and none has to be copied."""
        if self.side_stream is None:
            stream = 0
            images = nvimgcodec.as_images([target.numpy() for target in targets])
        else:
            stream = self.side_stream.cuda_stream
            images = nvimgcodec.as_images(targets, stream)
        decoded = self._decoder.decode(files, images=images, cuda_stream=stream)
        if failures := sum(image is None for image in decoded):
            raise DecoderFailed(f"it returned nothing for {failures} of {len(files)} JPEGs.")
