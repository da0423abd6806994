"""The resize of pictures that lie in one flat store, on whichever device holds it."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ....common.devices import to_device, uses_triton
from ....common.workers import Workers
from . import cpu, portable


def resize_stored(
    store: Tensor, layout: NDArray[np.int64], boxes: NDArray[np.float32], out: Tensor, workers: Workers
) -> None:
    """Fill `out` (views, images, height, width, channels) from `boxes` (images, views, 4).

    Each picture lies at its (offset, height, width) in `layout`.
    """
    boxes = np.ascontiguousarray(boxes)
    if uses_triton(store.device):
        from . import cuda

        cuda.resize_stored(store, to_device(layout, store.device), to_device(boxes, store.device), out)
    elif store.device.type == "cpu":
        workers.run(partial(cpu.resize_stored, store.numpy(), layout, boxes, out.numpy()), len(layout))
    else:
        portable.resize_stored(store, layout, boxes, out)
