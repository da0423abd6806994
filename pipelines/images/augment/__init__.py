"""From raw crops to normalised views, on the device."""

import math
from functools import partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ....common.buffers import Buffers
from ....common.devices import to_device, uses_triton
from ....common.workers import Workers
from ..pixels import PixelFormat
from ..survey import Statistics
from ..views import Resolution

Backend = Literal["fused", "kornia"]
VALUES_AT_ONCE = 2**26  # bounds the temporaries of a large batch
FLOAT_BYTES = 4
KORNIA_COPIES = 10  # of its input, that a step such as the hue's may hold


class Augment:
    """Makes the views of one resolution."""

    def __init__(
        self,
        resolution: Resolution,
        pixel_format: PixelFormat,
        statistics: Statistics,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        backend: Backend = "fused",
        workers: Workers | None = None,
    ) -> None:
        self._resolution = resolution
        self._white = pixel_format.white
        self._device = device
        self._dtype = dtype
        self._blurs = any(view.blur.p for view in resolution.views)
        self._view_values = math.prod(resolution.shape) * pixel_format.channels
        self._views_at_once = max(VALUES_AT_ONCE // self._view_values, 1)
        self._fused = backend == "fused" and (device.type == "cpu" or uses_triton(device))
        self._workers = workers or Workers()
        self._buffers = Buffers()
        mean, std = (torch.tensor(values, device=device) for values in (statistics.mean, statistics.std))
        self._normalise = (1 / std, -mean / std)
        self._identity = (torch.ones_like(std), torch.zeros_like(std))
        self._extras: list[nn.Module] = []
        if any(view.kornia for view in resolution.views):
            from .portable import extra_steps

            self._extras = [extra_steps(view.kornia, pixel_format.channels, view.shape) for view in resolution.views]

    def __call__(self, crops: Tensor, rows: NDArray[np.float32], extras: bool = True) -> Tensor:
        """(views, images, height, width, channels) in; (views × images, channels, height, width) out, channels last."""
        counts = [view.count * crops.shape[1] for view in self._resolution.views]
        recipes = np.repeat(np.arange(len(counts)), counts) if extras and self._extras else None
        crops = crops.flatten(0, 1)
        rows = rows.reshape(-1, rows.shape[-1])
        if len(crops) <= self._views_at_once:
            return self._make_views(crops, rows, recipes)
        views = torch.empty_like(crops, dtype=self._dtype).permute(0, 3, 1, 2)
        for start in range(0, len(crops), self._views_at_once):
            part = slice(start, start + self._views_at_once)
            views[part] = self._make_views(crops[part], rows[part], None if recipes is None else recipes[part])
        return views

    def reserved_bytes(self, images: int) -> int:
        """Two batches of views, as the last one lives while the next is made, and an estimate of the temporaries."""
        views = images * self._resolution.count
        if self._extras or not self._fused:
            temporary = KORNIA_COPIES * FLOAT_BYTES
        elif uses_triton(self._device):
            temporary = 2 * FLOAT_BYTES * self._blurs + self._dtype.itemsize * (views > self._views_at_once)
        else:
            temporary = FLOAT_BYTES + self._dtype.itemsize
        return self._view_values * (2 * views * self._dtype.itemsize + min(views, self._views_at_once) * temporary)

    def _make_views(self, crops: Tensor, rows: NDArray[np.float32], recipes: NDArray[np.int64] | None) -> Tensor:
        """`recipes` says whose further Kornia steps each view takes, if any are taken."""
        if self._fused and recipes is None:
            return self._run_kernel(crops, rows, *self._normalise, self._dtype)
        if self._fused:
            views = self._run_kernel(crops, rows, *self._identity, torch.float32)
        else:
            from .portable import colour_views

            views = colour_views(crops, rows, self._white, self._resolution.blur_radius)
        if recipes is not None:
            present, counts = np.unique(recipes, return_counts=True)
            parts = zip(present, views.split(counts.tolist()), strict=True)
            views = torch.cat([self._extras[recipe](part.contiguous()) for recipe, part in parts])
        gain, bias = (values[:, None, None] for values in self._normalise)
        return torch.addcmul(bias, views, gain).to(self._dtype).contiguous(memory_format=torch.channels_last)

    def _run_kernel(
        self, crops: Tensor, rows: NDArray[np.float32], gain: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> Tensor:
        radius = self._resolution.blur_radius
        if uses_triton(crops.device):
            from . import cuda

            on_device = to_device(rows, crops.device)
            out = cuda.colour_views(crops, on_device, self._white, radius if self._blurs else None, gain, bias, dtype)
        else:
            from . import cpu

            out = self._buffers.take(tuple(crops.shape), np.float32)
            arguments = crops.numpy(), rows, self._white, radius, gain.numpy(), bias.numpy(), out.numpy()
            self._workers.run(partial(cpu.colour_views, *arguments), len(crops))
        return out.permute(0, 3, 1, 2).to(dtype)
