"""What `viewmill doctor` reports. A loader counts as usable only once it has made the right crops."""

import platform
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..common.devices import default_device, device_name, uses_triton
from ..common.workers import usable_cores
from ..models.encoders.images import IMAGENET
from ..pipelines.images.augment import Augment
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.loaders import Crops, Loading
from ..pipelines.images.loaders.choices import CHOICES, not_usable
from ..pipelines.images.plan import plan_step
from ..pipelines.images.sources import open_source
from ..pipelines.images.views import Blur, Jitter, View, by_resolution
from ..pipelines.order import Order
from .launch import choose_precision

LIBRARIES = ("viewmill", "torch", "torchvision", "triton", "numba", "kornia", "accelerate", "timm", "simplejpeg")
VIEW = View(
    size=48, count=2, vertical_flip=0.5, turn=1, jitter=Jitter(p=0.9, hue=0.5), grey=0.2, blur=Blur(p=0.5), solarise=0.3
)
PICTURES = 16
COLOUR_TOLERANCE = 1e-3  # on the scale from 0 to 1
CROP_TOLERANCE = 1.0  # in grey levels, on average


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"


def _first_crops(folder: Path, choice: str, device: torch.device) -> Crops:
    loader, settings = CHOICES[choice]
    loading = Loading(full_scale=True, **settings)
    feed = ImageFeed(
        open_source(folder), [VIEW], IMAGENET, device, loader=loader, loading=loading, scratch=folder / ".scratch"
    )
    (crops,) = feed.loader.crops([plan_step(Order(PICTURES, PICTURES, 0), [VIEW], 0)])
    return crops


def _verdict(folder: Path, name: str, reference: Crops, device: torch.device) -> str:
    try:
        crops = _first_crops(folder, name, device)
    except Exception as error:  # whatever stops an optional library is the finding
        return not_usable(error)
    gap = (crops.pixels[0].float() - reference.pixels[0]).abs().mean()
    return "usable" if gap <= CROP_TOLERANCE else f"not usable: crops differ by {gap:.1f} grey levels"


def _kernels_in_use(device: torch.device) -> str:
    if uses_triton(device):
        return "Triton"
    return "Numba" if device.type == "cpu" else "plain torch"


def diagnose() -> dict[str, Any]:
    device = default_device()
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for number in range(PICTURES):
            noise = Image.fromarray(generator.integers(0, 256, (6, 8, 3), np.uint8))
            noise.resize((160, 120)).save(folder / f"{number}.jpg")
        reference = _first_crops(folder, "native", device)
        loaders = {name: _verdict(folder, name, reference, device) for name in CHOICES}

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
        "device": device_name(device),
        "gpus": torch.cuda.device_count(),
        "cores": usable_cores(),
        "precision": choose_precision("auto"),
        "loaders": loaders,
        "kernels": {
            "in use": _kernels_in_use(device),
            "largest difference from Kornia": difference,
            "agree": difference <= COLOUR_TOLERANCE,
        },
    }
