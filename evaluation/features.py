"""Features of whole image sets, in the evaluation view."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..common.collectives import gather_uneven, rank, ranks
from ..common.errors import UserError
from ..common.progress import Progress
from ..models.backbone import average_pool
from ..models.encoders.base import evaluating
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.sources import UNLABELLED, Source
from ..pipelines.randomness import held_out_mask, sample_ids

PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**23}  # on the CPU, small enough for activations to stay in cache
HELD_OUT_SHARE = 0.2
STATISTICS_SAMPLE = 1024


@dataclass(frozen=True)
class Labelled:
    features: Tensor
    labels: Tensor

    def rows(self, chosen: Tensor) -> "Labelled":
        return Labelled(self.features[chosen], self.labels[chosen])


def centre_batches(
    encoder: ImageEncoder, source: Source, ids: NDArray[np.int64], device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """(ids, views), without the bad files."""
    feed = ImageFeed.for_evaluation(source, encoder.preprocessing, device)
    batch_size = max(PIXELS_PER_BATCH[device.type] // encoder.preprocessing.size**2, 8)
    with Progress("embedding", len(ids), shown=rank() == 0) as progress:
        for done, (good, batch) in enumerate(feed.centres(batch_size, ids)):
            kept = slice(None) if good.all() else torch.from_numpy(good)
            yield batch.ids[kept], batch.stacks[0][kept]
            progress.update(done * batch_size)


def fit_statistics(encoder: ImageEncoder, batches: Iterable[Tensor]) -> None:
    """Set the batch-norm statistics from data. Without this, an untrained network is too easy a baseline."""
    torch.optim.swa_utils.update_bn((views for views in batches if len(views) > 1), encoder.backbone)


def untrained_baseline(encoder: ImageEncoder, source: Source, device: torch.device) -> ImageEncoder:
    twin = encoder.untrained_twin()
    twin.backbone.to(device)
    shuffled = np.random.default_rng(0).permutation(len(source))[:STATISTICS_SAMPLE]
    fit_statistics(twin, (views for _, views in centre_batches(twin, source, shuffled, device)))
    return twin


def feature_function(encoder: ImageEncoder, block: int | None = None) -> Callable[[Tensor], Tensor]:
    """The pooled output, or that of an earlier `block`, counted from 1. Block 0 is the raw pixels."""
    backbone = encoder.backbone
    if block is None:
        return backbone.pooled
    if block == 0:
        return lambda views: views.flatten(1)
    return lambda views: average_pool(pick_block(backbone.maps(views), block))


def pick_block(maps: list[Tensor], block: int | None) -> Tensor:
    if block is not None and not 0 < block <= len(maps):
        raise UserError(f"The backbone has blocks 1 to {len(maps)}, and no block {block}.")
    return maps[(block or 0) - 1]


def embed(
    encoder: ImageEncoder,
    source: Source,
    device: torch.device,
    ids: NDArray[np.int64] | None = None,
    block: int | None = None,
) -> tuple[Tensor, Tensor]:
    """(ids, features) on the device, without the bad files. Ranks share the work, and each gets the whole result."""
    ids = np.array_split(np.arange(len(source)) if ids is None else ids, ranks())[rank()]
    backbone = encoder.backbone.to(device)
    dtype, size = next(backbone.parameters()).dtype, encoder.preprocessing.size
    with evaluating(backbone):
        encode = feature_function(encoder, block)
        width = encode(
            torch.zeros(1, encoder.preprocessing.format.channels, size, size, dtype=dtype, device=device)
        ).shape[1]
        kept, features, done = (
            torch.empty(len(ids), dtype=torch.long, device=device),
            torch.empty(len(ids), width, device=device),
            0,
        )
        for own, views in centre_batches(encoder, source, ids, device):
            if len(own):
                kept[done : done + len(own)], features[done : done + len(own)] = own, encode(views.to(dtype))
                done += len(own)
    return gather_uneven(kept[:done]), gather_uneven(features[:done])


class LabelledPair:
    """The labelled images of a training set and a validation set, whose classes are matched by name.

    Without a validation set, a fixed fifth of the training set stands in for one.
    """

    def __init__(self, train: Source, val: Source | None) -> None:
        for source in (train, val):
            if source is not None and not source.classes:
                raise UserError(
                    f"{source.path} has no labels, which scoring needs. Put its images in a folder for each class."
                )
        self.train, self.val, self.classes = train, val or train, train.classes
        numbers = {name: number for number, name in enumerate(train.classes)}
        if unknown := [name for name in self.val.classes if name not in numbers]:
            raise UserError(f"{self.val.path} has classes that {train.path} lacks: {', '.join(unknown[:5])}.")
        self.val_labels = np.array([*(numbers[name] for name in self.val.classes), UNLABELLED])[self.val.labels]
        self.train_ids, self.val_ids = (
            np.flatnonzero(train.labels != UNLABELLED),
            np.flatnonzero(self.val_labels != UNLABELLED),
        )
        if val is None:
            held_out = held_out_mask(len(self.train_ids), HELD_OUT_SHARE)
            self.train_ids, self.val_ids = self.train_ids[~held_out], self.train_ids[held_out]

    def embed(
        self, encoder: ImageEncoder, device: torch.device, samples: int | None = None, block: int | None = None
    ) -> tuple[Labelled, Labelled]:
        train = _labelled(encoder, self.train, self.train_ids, self.train.labels, device, samples, block)
        return train, self.embed_val(encoder, device, samples, block)

    def embed_val(
        self, encoder: ImageEncoder, device: torch.device, samples: int | None = None, block: int | None = None
    ) -> Labelled:
        return _labelled(encoder, self.val, self.val_ids, self.val_labels, device, samples, block)


def _labelled(
    encoder: ImageEncoder,
    source: Source,
    ids: NDArray[np.int64],
    labels: NDArray[np.int32],
    device: torch.device,
    samples: int | None,
    block: int | None,
) -> Labelled:
    kept, features = embed(encoder, source, device, ids[sample_ids(len(ids), samples)] if samples else ids, block)
    return Labelled(features, torch.tensor(labels, dtype=torch.long, device=device)[kept])
