"""What `viewmill doctor` reports. A loader counts as usable only once it has made the right crops."""

import platform
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..common.devices import default_device
from ..common.workers import usable_cores
from ..models.encoders.images import IMAGENET
from ..pipelines.images.augment import Augment
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.loaders import Crops, LoaderName, Loading
from ..pipelines.images.plan import plan_step
from ..pipelines.images.sources import open_source
from ..pipelines.images.views import Blur, Jitter, View, by_resolution
from ..pipelines.order import Order
from .launch import choose_precision

LIBRARIES = ("viewmill", "torch", "torchvision", "triton", "numba", "kornia", "accelerate", "timm", "simplejpeg")
VIEW = View(size=48, count=2, jitter=Jitter(p=0.9, hue=0.5), grey=0.2, blur=Blur(p=0.5), solarise=0.3)
PICTURES = 16
COLOUR_TOLERANCE, CROP_TOLERANCE = 1e-3, 1.0  # on the scale from 0 to 1; in grey levels, on average
LOADERS: dict[str, tuple[LoaderName, Loading]] = {
    "native": ("native", Loading(resident=False, full_scale=True)),
    "resident": ("native", Loading(resident=True)),
    "nvimagecodec": ("native", Loading(decoder="nvimagecodec")),
    "dali": ("dali", Loading()),
    "ffcv": ("ffcv", Loading(full_scale=True)),
}


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"


def _first_crops(folder: Path, loader: LoaderName, loading: Loading, device: torch.device) -> Crops:
    feed = ImageFeed(
        open_source(folder), [VIEW], IMAGENET, device, loader=loader, loading=loading, scratch=folder / ".scratch"
    )
    (crops,) = feed.loader.crops([plan_step(Order(PICTURES, PICTURES, 0), [VIEW], 0)])
    return crops


def diagnose() -> dict[str, Any]:
    device, generator, loaders = default_device(), np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for number in range(PICTURES):
            Image.fromarray(generator.integers(0, 256, (6, 8, 3), np.uint8)).resize((160, 120)).save(
                folder / f"{number}.jpg"
            )
        reference = _first_crops(folder, *LOADERS["native"], device)
        for name, (loader, loading) in LOADERS.items():
            try:
                gap = (
                    (_first_crops(folder, loader, loading, device).pixels[0].float() - reference.pixels[0]).abs().mean()
                )
                loaders[name] = (
                    "usable" if gap <= CROP_TOLERANCE else f"not usable: crops differ by {gap:.1f} grey levels"
                )
            except Exception as error:  # whatever stops an optional library is the finding
                loaders[name] = f"not usable: {str(error).strip().splitlines()[0]}"

    (resolution,) = by_resolution([VIEW])
    fused, portable = (
        Augment(resolution, IMAGENET.format, IMAGENET.statistics, device, backend=backend)(
            reference.pixels[0], reference.plan.colours
        )
        for backend in ("fused", "kornia")
    )
    difference = (fused - portable).abs().max().item() * max(IMAGENET.statistics.std)
    return {
        "python": platform.python_version(),
        "libraries": {library: _version(library) for library in LIBRARIES},
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "gpus": torch.cuda.device_count(),
        "cores": usable_cores(),
        "precision": choose_precision("auto"),
        "loaders": loaders,
        "kernels": {
            "in use": "Triton" if device.type == "cuda" else "Numba",
            "largest difference from Kornia": difference,
            "agree": difference <= COLOUR_TOLERANCE,
        },
    }
