"""Other libraries' pipelines, from JPEG files to normalised views, each set up as its experienced users have it.

All run SimCLR's ImageNet chain: crop, flip, jitter(.8, .8, .8, .2) at 0.8, grey at 0.2, blur at 0.5, normalise.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import Image

from harness import CORES, Tick, avx2_only, device
from viewmill.pipelines.images.usual_loading import Samples, endless_batches

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
Crop = tuple[int, tuple[float, float]]  # size, and the range of its area
TWO_VIEWS: list[Crop] = [(224, (0.08, 1.0))] * 2
MULTI_CROP: list[Crop] = [(224, (0.14, 1.0))] * 2 + [(96, (0.05, 0.14))] * 6


@dataclass(frozen=True)
class Job:
    files: list[str]  # an epoch's entries
    crops: list[Crop]
    batch_size: int
    beton: Path | None = None  # the same bytes, each file once
    pack: Path | None = None


def epochs(job: Job, load: Callable[[str], Any]) -> Iterator[list[torch.Tensor]]:
    return endless_batches(Samples(job.files, load), job.batch_size, CORES, device())


def drain(batches: Iterable[Any], job: Job, tick: Tick) -> None:
    for _ in batches:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        tick(job.batch_size)


def open_rgb(file: str) -> Image.Image:
    return Image.open(file).convert("RGB")


def decode_rgb(data: bytes, side: float, fast: bool = True) -> Any:
    """As ours does, a JPEG shrinks in its decoder while it keeps this `side`. `fast` gives up a little quality."""
    if not data.startswith(b"\xff\xd8"):
        import imagecodecs

        return (imagecodecs.spng_decode if data.startswith(b"\x89PNG") else imagecodecs.webp_decode)(data)
    height, width, _, _ = simplejpeg.decode_jpeg_header(data)
    factor = max(each for each in (1, 2, 4, 8) if each == 1 or min(height, width) >= each * side)
    least = {"min_height": math.ceil(height / factor), "min_width": math.ceil(width / factor)}
    return simplejpeg.decode_jpeg(data, fastdct=fast, fastupsample=fast, **least)


def decode_for(crops: list[Crop], data: bytes) -> Any:
    """Large enough for the smallest crops of a 4:3 picture."""
    return decode_rgb(data, max(size / math.sqrt(least * 4 / 3) for size, (least, _) in crops))


def lightly_transform(crops: list[Crop]) -> Any:
    from lightly.transforms import SimCLRTransform, SwaVTransform

    size, (least, _) = crops[0]
    return SimCLRTransform(size, min_scale=least) if len(crops) == 2 else SwaVTransform(hf_prob=0.5, cj_strength=1.0)


def lightly(job: Job, tick: Tick) -> None:
    transform = lightly_transform(job.crops)
    drain(epochs(job, lambda file: transform(open_rgb(file))), job, tick)


def albumentations_chain() -> list[Any]:
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    if avx2_only():  # it looks its colours up through StringZilla, and blends through SimSIMD
        import simsimd
        import stringzilla

        stringzilla.reset_capabilities(["serial", "westmere", "haswell"])
        for capability in ("skylake", "ice", "genoa", "sapphire", "turin"):
            simsimd.disable_capability(capability)
    blur = A.GaussianBlur(sigma_limit=(0.1, 2.0), p=0.5)
    return [A.HorizontalFlip(), A.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8), A.ToGray(p=0.2), blur, A.Normalize(MEAN, STD)]


def albumentations_views(crops: list[Crop]) -> Callable[[Any], list[torch.Tensor]]:
    """Its crops are not antialiased, which is less work than ours. The views stay channels-last, which is cheaper."""
    import albumentations as A

    chains = [A.Compose([A.RandomResizedCrop((size, size), area), *albumentations_chain()]) for size, area in crops]
    return lambda image: [torch.from_numpy(chain(image=image)["image"]) for chain in chains]


def _albumentations_loading(job: Job, decoded: bool) -> Callable[[str], list[torch.Tensor]]:
    """Fed by simplejpeg. If `decoded`, the arrays are ready beforehand, and any workers share them."""
    views = albumentations_views(job.crops)

    def decode(file: str) -> Any:
        return decode_for(job.crops, Path(file).read_bytes())

    arrays = {file: decode(file) for file in set(job.files)} if decoded else {}
    return lambda file: views(arrays[file] if decoded else decode(file))


def albumentations(job: Job, tick: Tick, decoded: bool = False) -> None:
    drain(epochs(job, _albumentations_loading(job, decoded)), job, tick)


def albumentations_in_one_process(job: Job, tick: Tick, decoded: bool = False) -> None:
    """Its least cost: on one core, with no DataLoader, and into one batch that is used again."""
    load = _albumentations_loading(job, decoded)
    batch = [np.empty((job.batch_size, size, size, 3), np.float32) for size, _ in job.crops]
    generator = np.random.default_rng(0)
    while True:
        for place, entry in enumerate(generator.integers(len(job.files), size=job.batch_size)):
            for stack, view in zip(batch, load(job.files[entry]), strict=True):
                stack[place] = view.numpy()
        tick(job.batch_size)


def torchvision(job: Job, tick: Tick) -> None:
    """The v2 transforms on uint8 tensors from torchvision's own decoder, as its guide to performance advises."""
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    chain = [
        v2.RandomHorizontalFlip(),
        v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(13, (0.1, 2.0))], 0.5),  # three of the largest σ, where SimCLR has 23 taps
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD, inplace=True),
    ]
    transforms = [v2.Compose([v2.RandomResizedCrop(size, area), *chain]) for size, area in job.crops]

    def load(file: str) -> list[torch.Tensor]:
        image = decode_image(file, "RGB")
        return [transform(image) for transform in transforms]

    drain(epochs(job, load), job, tick)


def kornia_chain() -> torch.nn.Module:
    import kornia.augmentation as K

    return torch.nn.Sequential(
        K.RandomHorizontalFlip(),
        K.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
        K.RandomGrayscale(p=0.2),
        K.RandomGaussianBlur((23, 23), (0.1, 2.0), p=0.5),
        K.Normalize(torch.tensor(MEAN), torch.tensor(STD)),
    )


def kornia(job: Job, tick: Tick) -> None:
    """Workers decode and crop bytes; Kornia colours whole batches on the device."""
    from torchvision.transforms import v2

    crops = [v2.RandomResizedCrop(size, area) for size, area in job.crops]
    chain = kornia_chain()

    def load(file: str) -> list[torch.Tensor]:
        image = torch.from_numpy(decode_for(job.crops, Path(file).read_bytes())).permute(2, 0, 1)
        return [crop(image) for crop in crops]

    drain(([chain(view / 255) for view in views] for views in epochs(job, load)), job, tick)


def dali(job: Job, tick: Tick) -> None:
    """One decode for all views, and conditionals so that skipped steps cost nothing."""
    from nvidia.dali import fn, pipeline_def, types

    gpu = torch.cuda.is_available()

    def chance(p: float) -> Any:
        return fn.random.coin_flip(probability=p, dtype=types.BOOL)

    def view(image: Any, size: int, area: tuple[float, float]) -> Any:
        image = fn.random_resized_crop(image, size=size, random_area=area, antialias=True)
        if chance(0.8):
            factors = {name: fn.random.uniform(range=(0.2, 1.8)) for name in ("brightness", "contrast", "saturation")}
            image = fn.color_twist(image, hue=fn.random.uniform(range=(-72, 72)), **factors)
        if chance(0.2):
            image = fn.hsv(image, saturation=0.0)
        if chance(0.5):
            image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=(0.1, 2.0)))
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        return fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip(), mean=mean, std=std, output_layout="HWC")

    @pipeline_def(batch_size=job.batch_size, num_threads=CORES, device_id=0 if gpu else None, enable_conditionals=True)
    def define() -> Any:
        files, _ = fn.readers.file(files=job.files, random_shuffle=True, initial_fill=64)
        image = fn.decoders.image(files, device="mixed" if gpu else "cpu")
        views = []
        for size, area in job.crops:
            views.append(view(image, size, area))
        return tuple(views)

    pipeline = define()
    drain((pipeline.run() for _ in count()), job, tick)


def ffcv(job: Job, tick: Tick) -> None:
    """FFCV has no hue, grey or blur, so it is timed without them, which is less work than ours."""
    from ffcv import Loader, transforms
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
    from ffcv.pipeline import PipelineSpec

    def view(size: int, area: tuple[float, float]) -> Any:
        colours = [
            kind(0.8, p=0.8)
            for kind in (transforms.RandomBrightness, transforms.RandomContrast, transforms.RandomSaturation)
        ]
        normalise = transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)
        steps = [
            transforms.RandomHorizontalFlip(),
            *colours,
            normalise,
            transforms.ToTensor(),
            transforms.ToDevice(device()),
        ]
        return PipelineSpec("image", RandomResizedCropRGBImageDecoder((size, size), scale=area), steps)

    pipelines = {"image": None, "label": None} | {f"view{number}": view(*crop) for number, crop in enumerate(job.crops)}
    entries = np.random.default_rng(0).permutation(len(job.files)) % len(set(job.files))
    loader = Loader(str(job.beton), job.batch_size, CORES, indices=entries, pipelines=pipelines)
    drain((batch for _ in count() for batch in loader), job, tick)
