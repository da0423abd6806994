"""A training loop from lightly's parts, given all of a recipe that its users could have too.

It takes the recipe's backbone, views, ramp, optimiser and schedule, and our precision and memory format.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import harness
import peers
from gpu_plan import ALBUMENTATIONS_COMPILED, LIGHTLY, LIGHTLY_COMPILED
from harness import CORES, Tick
from viewmill.engine.launch import DTYPES, choose_precision
from viewmill.engine.optimisers import Schedule, build_optimiser
from viewmill.engine.tasks.image_settings import ImageConfig, Normalise
from viewmill.methods import Setup
from viewmill.models import vision
from viewmill.pipelines.images.usual_loading import Samples
from viewmill.pipelines.images.views import View
from viewmill.pipelines.order import Order

WORKERS = CORES if CORES > 1 else 0  # on one core, a worker would only add its copying
Transform = Callable[[Any], Tensor]


def lightly_view(view: View, normalise: Normalise) -> Transform:
    """For Pillow's images, on which it is twice as fast as on tensors."""
    from lightly.transforms.simclr_transform import SimCLRViewTransform
    from torchvision.transforms import v2

    jitter = view.jitter
    chain = SimCLRViewTransform(
        cj_prob=jitter.p,
        cj_bright=jitter.brightness,
        cj_contrast=jitter.contrast,
        cj_sat=jitter.saturation,
        cj_hue=jitter.hue,
        random_gray_scale=view.grey,
        gaussian_blur=view.blur.p,
        sigmas=view.blur.sigma,
        hf_prob=view.flip,
        normalize=dict(normalise),
    ).transform
    chain.transforms[0] = v2.RandomResizedCrop(view.shape, view.area)  # its arguments set no largest area
    return chain


def albumentations_view(view: View, normalise: Normalise) -> Transform:
    """For arrays. Its crops are not antialiased, which is less work than ours."""
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    jitter = view.jitter
    steps = [
        A.RandomResizedCrop(view.shape, view.area),
        A.HorizontalFlip(p=view.flip),
        A.ColorJitter(jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue, p=jitter.p),
        A.ToGray(p=view.grey),
        A.GaussianBlur(sigma_limit=view.blur.sigma, p=view.blur.p),
        A.Normalize(normalise.mean, normalise.std),
        A.ToTensorV2(),
    ]
    chain = A.Compose([step for step in steps if step.p])
    return lambda image: chain(image=image)["image"]


def open_array(file: str) -> np.ndarray:
    import cv2

    return cv2.imread(file, cv2.IMREAD_COLOR_RGB)


@dataclass(frozen=True)
class Loop:
    open_image: Callable[[str], Any]
    make_transform: Callable[[View, Normalise], Transform]
    compiled: bool = False

    def train(self, config: ImageConfig, files: Sequence[str], tick: Tick) -> nn.Module:
        """Take `config.steps` steps, and return the backbone."""
        device = harness.device()
        dtype = DTYPES[choose_precision("auto")]
        torch.backends.cudnn.benchmark = True
        torch.manual_seed(config.seed)
        model = (SwAV if config.method.name == "swav" else SimCLR)(config)
        model.to(device, memory_format=torch.channels_last)
        if self.compiled:
            model.encode.compile(dynamic=False)
        optimiser = build_optimiser(_parameter_groups(model), config.optimiser, bfloat16=dtype == torch.bfloat16)
        schedule = Schedule(optimiser, config.optimiser, Setup(len(files), config.batch_size, config.steps))

        for step, views in enumerate(self._batches(config, files, device)):
            schedule.set_step(step)
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(views)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            tick(config.batch_size)
        return model.encode[0]

    def _batches(self, config: ImageConfig, files: Sequence[str], device: torch.device) -> Iterator[list[Tensor]]:
        is_resident = config.loading.resident is not False
        open_image = {file: self.open_image(file) for file in files}.get if is_resident else self.open_image
        order = Order(len(files), config.batch_size, config.seed)
        for scale, steps in groupby(range(config.steps), lambda step: config.ramp.scale(step / config.steps)):
            views = [view.scaled(scale) for view in config.views.values() for _ in range(view.count)]
            transforms = [self.make_transform(view, config.normalise) for view in views]

            def load(file: str, transforms: list[Transform] = transforms) -> list[Tensor]:
                image = open_image(file)
                return [transform(image) for transform in transforms]

            loader = DataLoader(
                Samples(files, load),
                batch_sampler=(order.ids(step).tolist() for step in steps),
                num_workers=WORKERS,
                pin_memory=device.type == "cuda",
            )
            for batch in loader:
                yield [view.to(device, non_blocking=True, memory_format=torch.channels_last) for view in batch]


LOOPS = {
    LIGHTLY: Loop(peers.open_rgb, lightly_view),
    LIGHTLY_COMPILED: Loop(peers.open_rgb, lightly_view, compiled=True),
    "lightly, Albumentations": Loop(open_array, albumentations_view),
    ALBUMENTATIONS_COMPILED: Loop(open_array, albumentations_view, compiled=True),
}
EAGER_LOOPS = [name for name, loop in LOOPS.items() if not loop.compiled]


def _backbone(config: ImageConfig) -> nn.Module:
    backbone = vision.build(vision.Architecture(config.backbone))
    vision.measure_width(backbone, 3, [32])
    return backbone


def _parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    vectors = [parameter for parameter in trained if parameter.ndim <= 1]
    return [
        {"params": matrices, "share": 1.0, "adapt": True, "orthogonal": True},
        {"params": vectors, "share": 1.0, "adapt": False},
    ]


class SimCLR(nn.Module):
    def __init__(self, config: ImageConfig) -> None:
        from lightly.loss import NTXentLoss
        from lightly.models.modules import SimCLRProjectionHead

        super().__init__()
        backbone = _backbone(config)
        head = SimCLRProjectionHead(backbone.width, backbone.width) if config.method.head else nn.Identity()
        self.encode = nn.Sequential(backbone, head)
        self.criterion = NTXentLoss(config.method.temperature)

    def forward(self, views: list[Tensor]) -> Tensor:
        embeddings = [self.encode(view).float() for view in views]
        with torch.autocast(views[0].device.type, enabled=False):  # as ours is; bfloat16 is coarse at a low temperature
            return self.criterion(*embeddings)


class SwAV(nn.Module):
    def __init__(self, config: ImageConfig) -> None:
        from lightly.loss import SwaVLoss
        from lightly.models.modules import SwaVProjectionHead, SwaVPrototypes

        super().__init__()
        backbone = _backbone(config)
        self.encode = nn.Sequential(backbone, SwaVProjectionHead(backbone.width))
        self.prototypes = SwaVPrototypes()
        self.criterion = SwaVLoss()

    def forward(self, views: list[Tensor]) -> Tensor:
        self.prototypes.normalize()
        scores = [self.prototypes(F.normalize(self.encode(view))) for view in views]
        return self.criterion(scores[:2], scores[2:])
