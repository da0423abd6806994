"""Scoring an image encoder without labels, on a fixed sample of a set."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common.collectives import gather_uneven, rank, ranks
from ..common.progress import Progress
from ..models.encoders.base import evaluating
from ..models.encoders.images import ImageEncoder
from ..pipelines.images.feed import ImageFeed
from ..pipelines.images.loaders import Loading
from ..pipelines.images.sources import Source
from ..pipelines.images.views import Jitter, View
from ..pipelines.order import Order
from ..pipelines.randomness import sample_ids
from .features import Ids, fitting_batch_size, map_views, scoring_function
from .pairs import NoScore
from .spectra import lidar, rankme

LIDAR_VIEWS = 4
PASSES = 1 + LIDAR_VIEWS  # through the network, for each image
USUAL_IMAGES = 1024
IMAGES_PER_FEATURE = 2  # neither score can exceed the number of images
FEWEST_IMAGES = 128


class LabelFreeScores(NamedTuple):
    rankme: float
    lidar: float
    images: int
    width: int  # of the features; neither score can exceed it
    bad_files: int

    def named(self) -> dict[str, float]:
        """The entries that stand for these scores beside others."""
        return {"rankme": self.rankme, "rankme_samples": self.images, "lidar": self.lidar, "lidar_samples": self.images}


class Sample(NamedTuple):
    """The features of some readable images of a set."""

    ids: Ids
    features: Tensor  # (images, width), in the evaluation view
    augmented: Tensor  # (images, views, width)
    bad_files: int

    def scores(self) -> LabelFreeScores:
        images, width = self.features.shape
        return LabelFreeScores(rankme(self.features), lidar(self.augmented), images, width, self.bad_files)


def sample_size(encoder: ImageEncoder, most_passes: int | None = None) -> int:
    """Enough images for the encoder's width, or fewer if only so many passes through it can be afforded."""
    wanted = max(USUAL_IMAGES, IMAGES_PER_FEATURE * encoder.backbone.width)
    return wanted if most_passes is None else min(wanted, max(most_passes // PASSES, FEWEST_IMAGES))


def embed_sample(
    encoder: ImageEncoder,
    source: Source,
    device: torch.device,
    images: int | None = None,
    batch_size: int | None = None,
) -> Sample:
    """The images and their views depend on neither the encoder's weights, the batch size nor the number of ranks."""
    batch_size = batch_size or fitting_batch_size(encoder, device)
    given = np.array(sample_ids(len(source), images or sample_size(encoder)))
    readable, (features,) = map_views(encoder, source, given, device, [scoring_function(encoder, device)], batch_size)
    ids = readable.cpu().numpy()
    if len(ids) < 2:
        raise NoScore(f"RankMe and LiDAR need two readable images, and the sample of {source.path} has {len(ids)}.")
    augmented = _embed_augmented(encoder, source, ids, device, max(batch_size // LIDAR_VIEWS, 1))
    return Sample(ids, features, augmented, len(given) - len(ids))


def _embed_augmented(encoder: ImageEncoder, source: Source, ids: Ids, device: torch.device, batch_size: int) -> Tensor:
    preprocessing = encoder.preprocessing.for_data(source)
    # Not the run's own views, so that runs with different augmentations, and public models, meet the same test.
    view = View(size=preprocessing.shape, count=LIDAR_VIEWS, area=(0.3, 1), flip=0, jitter=Jitter(p=0.8), grey=0.1)
    loading = Loading(resident=False, cache_gib=0, max_bad_share=1)
    feed = ImageFeed(source, [view], preprocessing, device, loading=loading)
    whole = feed.plan(Order(len(ids), len(ids), seed=0), step=0)
    own = np.array_split(np.arange(len(ids)), ranks())[rank()]
    batches = (own[start : start + batch_size] for start in range(0, len(own), batch_size))
    plans = (
        replace(whole, ids=ids[rows], rules=whole.rules[rows], colours=whole.colours.take(rows, 1)) for rows in batches
    )
    features = scoring_function(encoder, device)
    parts = [torch.empty(0, LIDAR_VIEWS, encoder.backbone.width, device=device)]  # a rank may have no images
    with evaluating(encoder.backbone), Progress("embedding views", len(own), shown=rank() == 0) as progress:
        for done, batch in enumerate(feed.batches_of(plans, begin=lambda step: 0), 1):
            parts.append(features(batch.stacks[0]).unflatten(0, (LIDAR_VIEWS, -1)).transpose(0, 1))
            progress.update(done * batch_size)
    return gather_uneven(torch.cat(parts))
