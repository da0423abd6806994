"""Crops from a store: one flat buffer on the device, with each picture at its (offset, height, width)."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ....common.devices import to_device, uses_triton
from ..boxes import batch_boxes
from ..plan import StepPlan
from ..resize import cpu, portable
from .base import Crops, Loader


def crop_store(
    loader: Loader, plan: StepPlan, ids: NDArray[np.int64], store: Tensor, layout: NDArray[np.int64]
) -> Crops:
    boxes = batch_boxes(plan.rules, layout[:, 1:])
    pixels = loader.blank_pixels_on_device(plan)
    for resolution, out in zip(loader.resolutions, pixels, strict=True):
        own_boxes = np.ascontiguousarray(boxes[:, resolution.span])
        if uses_triton(store.device):
            from ..resize import cuda

            cuda.resize_stored(store, to_device(layout, store.device), to_device(own_boxes, store.device), out)
        elif store.device.type == "cpu":
            loader.workers.run(partial(cpu.resize_stored, store.numpy(), layout, own_boxes, out.numpy()), len(ids))
        else:
            portable.resize_stored(store, layout, own_boxes, out)
    return Crops(plan, ids, boxes, layout[:, 1:], pixels)
