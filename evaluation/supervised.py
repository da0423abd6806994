"""What the protocols that train on labels have in common."""

import copy
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..common.progress import Progress
from ..common.schedules import warmup_then_decay
from ..models.encoders.images import ImageEncoder
from ..models.surgery import use_channels_last
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.sources import Subset
from ..pipelines.images.views import View
from ..pipelines.order import Order

WARMUP_SHARE = 0.05


def fit[Item](
    optimiser: torch.optim.Optimizer, loss_of: Callable[[Item], Tensor], batches: Iterable[Item], steps: int, title: str
) -> None:
    """A short warmup to each group's rate, then a cosine."""
    warmup = max(int(WARMUP_SHARE * steps), 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: warmup_then_decay(step, steps, warmup))
    with Progress(title, steps) as progress:
        for step, batch in enumerate(batches, 1):
            optimiser.zero_grad()
            loss_of(batch).backward()
            optimiser.step()
            schedule.step()
            progress.update(step)


def shuffled(size: int, batch_size: int, steps: int) -> Iterator[NDArray[np.int64]]:
    return map(Order(size, min(batch_size, size), seed=0).ids, range(steps))


def protocol_view(encoder: ImageEncoder) -> View:
    """The papers' random crop and flip. Small views are cropped gently, as little would be left of them."""
    preprocessing = encoder.preprocessing
    return View(size=preprocessing.shape, area=(0.08 if preprocessing.size > 64 else 0.6, 1.0))


def cropped_batches(
    encoder: ImageEncoder, subset: Subset, view: View, batch_size: int, steps: int, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """(views, labels)."""
    feed = ImageFeed(subset, [view], encoder.preprocessing, device)
    labels = torch.tensor(subset.labels, dtype=torch.long, device=device)
    for batch in feed.batches(Order(len(subset), min(batch_size, len(subset)), seed=0), range(steps)):
        yield batch.stacks[0], labels[batch.ids]


def trainable_copy(encoder: ImageEncoder, device: torch.device) -> ImageEncoder:
    twin = copy.deepcopy(encoder)
    twin.backbone.to(device).train()
    use_channels_last(twin.backbone)
    return twin


def zero_linear(inputs: int, outputs: int, device: torch.device) -> nn.Linear:
    """Starting at zero, it sends no noise into the backbone."""
    layer = nn.Linear(inputs, outputs, device=device)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
