"""Crops from a store: one flat buffer on the device, with each picture at its (offset, height, width)."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..boxes import batch_boxes
from ..plan import StepPlan
from ..resize.stored import resize_stored
from .base import Crops, Loader


def crop_store(
    loader: Loader, plan: StepPlan, ids: NDArray[np.int64], store: Tensor, layout: NDArray[np.int64]
) -> Crops:
    boxes = batch_boxes(plan.rules, layout[:, 1:])
    pixels = loader.blank_pixels_on_device(plan)
    for resolution, out in zip(loader.resolutions, pixels, strict=True):
        resize_stored(store, layout, boxes[:, resolution.span], out, loader.workers)
    return Crops(plan, ids, boxes, layout[:, 1:], pixels)
