"""The native loader with JPEGs decoded on the GPU by nvImageCodec, and cropped there as a resident set is."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....common.devices import to_device
from ....common.errors import import_extra
from ..decode import Jpeg
from ..plan import StepPlan
from .base import Crops
from .resident import StoreLoader

nvimgcodec = import_extra("nvidia.nvimgcodec", "pip install 'nvidia-nvimgcodec-cu13[nvjpeg]'")
CPU_ONLY = -99999  # NVIMGCODEC_DEVICE_CPU_ONLY, which the Python module does not export


class NvImageCodecLoader(StoreLoader):
    @cached_property
    def _decoder(self) -> Any:
        if self.device.type == "cuda":
            return nvimgcodec.Decoder(self.device.index or 0, self.workers.threads, options=":fancy_upsampling=1")
        return nvimgcodec.Decoder(
            CPU_ONLY, max(self.workers.threads - 1, 1), [nvimgcodec.Backend(nvimgcodec.BackendKind.CPU_ONLY)]
        )

    def crops(self, plans: Iterable[StepPlan]) -> Iterator[Crops]:
        return map(self.delivered, self.in_background(self._make, plans))

    def _make(self, plan: StepPlan) -> Crops:
        with torch.cuda.stream(self.copies):
            ids, pictures = self._decoded(plan, trusted=True)
            layout = np.array([(picture.numel(), *picture.shape[:2]) for picture in pictures])
            layout[:, 0] = layout[:, 0].cumsum() - layout[:, 0]
            crops = self.crop_store(plan, ids, torch.cat([picture.reshape(-1) for picture in pictures]), layout)
        if self.copies is not None:
            self.copies.synchronize()  # in this thread alone; the decoder's buffers are freed on return
        return crops

    def _decoded(self, plan: StepPlan, trusted: bool) -> tuple[NDArray[np.int64], list[Tensor]]:
        ids, pictures = self.for_other_decoder(plan, trusted)
        files = [picture.data for picture in pictures if isinstance(picture, Jpeg)]
        stream = self.copies.cuda_stream if self.copies else 0
        images = self._decoder.decode(files, cuda_stream=stream) if files else []
        if any(image is None for image in images):  # our own decoder says which file is bad, and why
            return self._decoded(plan, trusted=False)
        decoded = (torch.from_dlpack(image) if self.copies else torch.from_numpy(np.asarray(image)) for image in images)
        return ids, [
            next(decoded) if isinstance(each, Jpeg) else to_device(each.copy(), self.device) for each in pictures
        ]
