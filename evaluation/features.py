"""Features of whole image sets, in the evaluation view."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..common.collectives import gather_uneven, rank, ranks
from ..common.devices import has_bfloat16
from ..common.errors import UserError
from ..common.progress import Progress, say
from ..models.backbone import average_pool
from ..models.encoders.base import evaluating
from ..models.encoders.baseline import STATISTICS_SAMPLE, fitted_baseline
from ..models.encoders.images import ImageEncoder
from ..models.memory import autocasting, scoring_batch_size
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.sources import Source, open_source
from ..pipelines.images.sources.opening import Paths
from ..pipelines.images.sources.skipped import describe_left_out

HELD_OUT_SHARE = 0.2
Ids = NDArray[np.int64]
ViewFunction = Callable[[Tensor], Tensor]  # from a batch of views to a row for each


class NotFinite(UserError):
    """The weights are of no use."""


@dataclass(frozen=True)
class Labelled:
    features: Tensor
    labels: Tensor

    def rows(self, chosen: Tensor) -> "Labelled":
        return Labelled(self.features[chosen], self.labels[chosen])


def fitting_batch_size(encoder: ImageEncoder, device: torch.device) -> int:
    """For passes without gradients, in the memory that is free now."""
    preprocessing = encoder.preprocessing
    with evaluating(encoder.backbone.to(device)):
        return scoring_batch_size(encoder.backbone, preprocessing.format.channels, max(preprocessing.shape), device)


def centre_batches(
    encoder: ImageEncoder, source: Source, ids: Ids, device: torch.device, batch_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """(ids, views), without the bad files."""
    feed = ImageFeed.for_evaluation(source, encoder.preprocessing, device)
    with Progress("embedding", len(ids), shown=rank() == 0) as progress:
        for done, (good, batch) in enumerate(feed.centres(batch_size, ids), 1):
            if good.any():
                kept = slice(None) if good.all() else torch.from_numpy(good)
                yield batch.ids[kept], batch.stacks[0][kept]
            progress.update(done * batch_size)


def at_size(encoder: ImageEncoder, size: int) -> ImageEncoder:
    """The same network, for views of another size."""
    return replace(encoder, preprocessing=replace(encoder.preprocessing, size=size))


def untrained_baseline(
    encoder: ImageEncoder, source: Source, device: torch.device, size: int | None = None, most: int = STATISTICS_SAMPLE
) -> ImageEncoder:
    """Its batch-norm statistics come from at most `most` images, at `size` if that is not the encoder's own."""
    viewer = at_size(encoder, size or encoder.preprocessing.size)

    def batches_of(ids: Ids) -> Iterator[Tensor]:
        batch_size = max(fitting_batch_size(viewer, device), 2)
        batches = centre_batches(viewer, source, ids, device, batch_size)
        yield from (views for _, views in batches if len(views) > 1)

    return fitted_baseline(encoder.untrained_twin, batches_of, len(source), device, most)


def feature_function(encoder: ImageEncoder, block: int | None = None) -> ViewFunction:
    """The pooled output, or that of an earlier `block`, counted from 1. Block 0 is the raw pixels."""
    backbone = encoder.backbone
    dtype = next(backbone.parameters()).dtype

    def features(views: Tensor) -> Tensor:
        if block == 0:
            return views.flatten(1)
        if block is None:
            return backbone.pooled(views.to(dtype))
        return average_pool(pick_block(backbone.maps(views.to(dtype)), block))

    return features


def fastest_dtype(encoder: ImageEncoder, device: torch.device) -> torch.dtype:
    """To autocast to. Deep images stay in float32, which keeps their levels."""
    return torch.bfloat16 if has_bfloat16(device) and encoder.preprocessing.format.bits == 8 else torch.float32


def scoring_function(
    encoder: ImageEncoder, device: torch.device, block: int | None = None, cpu_bfloat16: bool = False
) -> ViewFunction:
    """`feature_function` under autocast on a GPU, and on the CPU if it is allowed there."""
    features = feature_function(encoder, block)
    dtype = fastest_dtype(encoder, device) if device.type == "cuda" or cpu_bfloat16 else torch.float32

    def autocast_features(views: Tensor) -> Tensor:
        with autocasting(device, dtype):
            return features(views).float()

    return autocast_features


def pick_block(maps: list[Tensor], block: int | None) -> Tensor:
    if block is None:
        return maps[-1]
    if not 0 < block <= len(maps):
        raise UserError(f"The backbone has blocks 1 to {len(maps)}, and no block {block}.")
    return maps[block - 1]


def map_views(
    encoder: ImageEncoder,
    source: Source,
    ids: Ids,
    device: torch.device,
    functions: Sequence[ViewFunction],
    batch_size: int | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The ids of the readable images, and each function's rows for them, from one pass over the files.

    Ranks share the work, and each gets the whole result.
    """
    batch_size = batch_size or fitting_batch_size(encoder, device)
    own_ids = np.array_split(ids, ranks())[rank()]
    preprocessing = encoder.preprocessing
    blank = torch.zeros(1, preprocessing.format.channels, *preprocessing.shape, device=device)
    with evaluating(encoder.backbone.to(device)):
        readable = torch.empty(len(own_ids), dtype=torch.long, device=device)
        outputs = [torch.empty(len(own_ids), function(blank).shape[1], device=device) for function in functions]
        done = 0
        for batch_ids, views in centre_batches(encoder, source, own_ids, device, batch_size):
            rows = slice(done, done + len(views))
            readable[rows] = batch_ids
            for output, function in zip(outputs, functions, strict=True):
                output[rows] = function(views)
            done = rows.stop
    outputs = [gather_uneven(output[:done]) for output in outputs]
    if not all(output.sum().isfinite() for output in outputs):
        raise NotFinite("The weights give features that are not finite, so the run that made them diverged.")
    return gather_uneven(readable[:done]), outputs


def embed(
    encoder: ImageEncoder, source: Source, device: torch.device, ids: Ids | None = None, block: int | None = None
) -> tuple[Tensor, Tensor]:
    """(ids, features) on the device, in full precision and without the bad files."""
    ids = np.arange(len(source)) if ids is None else ids
    readable, (features,) = map_views(encoder, source, ids, device, [feature_function(encoder, block)])
    return readable, features


def open_images(paths: Paths) -> Source:
    """Every image, of all splits. What is left out is said."""
    source = open_source(paths)
    for line in describe_left_out(source.left_out):
        say(line)
    return source


def map_all(encoder: ImageEncoder, source: Source, device: torch.device, function: ViewFunction) -> tuple[Ids, Tensor]:
    """The ids of all readable images, and the function's rows for them. Bad files are counted aloud."""
    ids, (rows,) = map_views(encoder, source, np.arange(len(source)), device, [function])
    if len(ids) < len(source):
        say(f"Left out {len(source) - len(ids):,} bad file(s) of {len(source):,}.")
    return ids.cpu().numpy(), rows
