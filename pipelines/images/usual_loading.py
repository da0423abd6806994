"""The usual PyTorch way from files to views, against which viewmill's own is timed."""

import io
from collections.abc import Callable, Iterator, Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from .survey import Statistics
from .views import View

BLUR_SHARE = 0.1  # of the view's side that the kernel spans, as in SimCLR


class Samples[File](Dataset[list[Tensor]]):
    def __init__(self, files: Sequence[File], load: Callable[[File], list[Tensor]]) -> None:
        self.files = files
        self.load = load

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> list[Tensor]:
        return self.load(self.files[index])


def endless_batches[File](
    samples: Samples[File], batch_size: int, workers: int, device: torch.device
) -> Iterator[list[Tensor]]:
    loader = DataLoader(
        samples,
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=True,
        pin_memory=device.type == "cuda",
    )
    while True:
        for views in loader:
            yield [view.to(device, non_blocking=True) for view in views]


class TorchvisionViews:
    """A recipe's views of a file's bytes, through Pillow and torchvision. Extra Kornia steps are left out."""

    def __init__(self, views: Sequence[View], statistics: Statistics) -> None:
        self._transforms = [_transform(view, statistics) for view in views for _ in range(view.count)]

    def __call__(self, data: bytes) -> list[Tensor]:
        image = Image.open(io.BytesIO(data)).convert("RGB")
        return [transform(image) for transform in self._transforms]


def _transform(view: View, statistics: Statistics) -> v2.Compose:
    height, width = view.shape
    turns = v2.RandomChoice([v2.RandomRotation((degrees, degrees)) for degrees in (0, 90, 180, 270)])
    jitter = view.jitter
    colours = v2.ColorJitter(jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue)
    blur = v2.GaussianBlur(int(BLUR_SHARE * min(view.shape)) | 1, view.blur.sigma)
    return v2.Compose(
        [
            v2.RandomResizedCrop(view.shape, view.area, [each * width / height for each in view.aspect]),
            v2.RandomHorizontalFlip(view.flip),
            v2.RandomVerticalFlip(view.vertical_flip),
            v2.RandomApply([turns], view.turn),
            v2.RandomApply([colours], jitter.p),
            v2.RandomGrayscale(view.grey),
            v2.RandomApply([blur], view.blur.p),
            v2.RandomSolarize(128, view.solarise),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(statistics.mean, statistics.std),
        ]
    )
