"""From raw crops to normalised views, on the device."""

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
        self._dtype = dtype
        self._fused = backend == "fused" and (device.type == "cpu" or uses_triton(device))
        self._workers = workers or Workers()
        self._buffers = Buffers()
        mean, std = (torch.tensor(values, device=device) for values in (statistics.mean, statistics.std))
        self._normalise = (1 / std, -mean / std)
        self._identity = (torch.ones_like(std), torch.zeros_like(std))
        self._extras: list[nn.Module] = []
        if any(view.kornia for view in resolution.views):
            from .portable import extra_steps

            self._extras = [extra_steps(view.kornia, pixel_format.channels, view.size) for view in resolution.views]

    def __call__(self, crops: Tensor, rows: NDArray[np.float32], extras: bool = True) -> Tensor:
        """(views, images, size, size, channels) in; (views × images, channels, size, size) out, channels last."""
        images = crops.shape[1]
        extras = extras and bool(self._extras)
        crops = crops.flatten(0, 1)
        rows = rows.reshape(-1, rows.shape[-1])
        if self._fused and not extras:
            return self._run_kernel(crops, rows, *self._normalise, self._dtype)
        if self._fused:
            views = self._run_kernel(crops, rows, *self._identity, torch.float32)
        else:
            from .portable import colour_views

            views = colour_views(crops, rows, self._white, self._resolution.blur_radius)
        if extras:
            parts = views.split([view.count * images for view in self._resolution.views])
            views = torch.cat([extra(part.contiguous()) for extra, part in zip(self._extras, parts, strict=True)])
        gain, bias = (values[:, None, None] for values in self._normalise)
        return torch.addcmul(bias, views, gain).to(self._dtype).contiguous(memory_format=torch.channels_last)

    def _run_kernel(
        self, crops: Tensor, rows: NDArray[np.float32], gain: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> Tensor:
        radius = self._resolution.blur_radius
        if uses_triton(crops.device):
            from . import cuda

            blurs = any(view.blur.p for view in self._resolution.views)
            on_device = to_device(rows, crops.device)
            out = cuda.colour_views(crops, on_device, self._white, radius if blurs else None, gain, bias, dtype)
        else:
            from . import cpu

            out = self._buffers.take(tuple(crops.shape), np.float32)
            arguments = crops.numpy(), rows, self._white, radius, gain.numpy(), bias.numpy(), out.numpy()
            self._workers.run(partial(cpu.colour_views, *arguments), len(crops))
        return out.permute(0, 3, 1, 2).to(dtype)
