"""Loaders decode and crop, and nothing else. This module chooses one."""

import math
from pathlib import Path
from typing import Literal

import torch

from ..reader import Reader
from ..views import Resolution
from .base import Crops, Loader, Loading, Reserved
from .cache_budget import choose_budget
from .caching import CachingLoader
from .native import NativeLoader
from .resident import ResidentLoader

__all__ = ["Crops", "Loader", "LoaderName", "Loading", "Reserved", "open_loader"]

LoaderName = Literal["auto", "native", "dali", "ffcv"]
RESIDENT_HOST_BYTES = 200 * 2**20  # a CPU step dwarfs its decoding, so more memory buys nothing
RESIDENT_GPU_SHARE = 0.2


def _resident_budget(device: torch.device, settings: Loading) -> float:
    if settings.resident is not None:
        return math.inf if settings.resident else 0
    # The total, not what is free, so that every rank and every restart decides alike.
    return RESIDENT_GPU_SHARE * torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else RESIDENT_HOST_BYTES


def open_loader(
    name: LoaderName,
    reader: Reader,
    resolutions: list[Resolution],
    device: torch.device,
    settings: Loading,
    scratch: Path | None = None,
) -> tuple[Loader, str]:
    """The loader, and a line that says which it is and why. FFCV converts other sources into `scratch`."""
    reader.source.require_random_access()
    arguments = reader, resolutions, device, settings
    if name == "dali":
        from .dali import DaliLoader

        return DaliLoader(*arguments), "dali: as asked"
    if name == "ffcv":
        from .ffcv import FfcvLoader

        return FfcvLoader(*arguments, scratch), "ffcv: as asked"
    if settings.decoder == "nvimagecodec":
        from .nvimagecodec import NvImageCodecLoader

        return NvImageCodecLoader(*arguments), "native, decoding with nvImageCodec: as asked"

    if budget := _resident_budget(device, settings):
        resident = ResidentLoader(*arguments, budget)
        if resident.fits:
            return resident, f"native, resident: {_size(resident)}, so it is decoded once and held on the device"
    native = NativeLoader(*arguments)
    cache = choose_budget(native)
    if cache is None:
        return native, "native, threaded: each step decodes its own images"
    return CachingLoader(*arguments, cache), f"native, cached: {_size(native)}, and {cache.describe()}"


def _size(loader: Loader) -> str:
    return f"the set is about {loader.footprint.total / 2**20:,.0f} MiB decoded"
