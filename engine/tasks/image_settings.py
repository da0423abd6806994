"""The settings of a run on images, and the preprocessing and feed that they ask for."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from ...common.settings import Settings
from ...common.workers import Workers
from ...models.networks import FrontName
from ...pipelines.images.augment import Backend
from ...pipelines.images.feed import ImageFeed
from ...pipelines.images.loaders import LoaderName, Loading
from ...pipelines.images.pixels import RGB
from ...pipelines.images.preprocessing import Preprocessing
from ...pipelines.images.sources import Source
from ...pipelines.images.survey import Statistics, measure, survey
from ...pipelines.images.views import Ramp, View
from ..config import Config


class Normalise(Settings):
    """For 8-bit RGB. Other data is normalised by the statistics of its own bands."""

    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


def _without_removed(views: Any) -> Any:
    return {name: view for name, view in views.items() if view is not None} if isinstance(views, dict) else views


class ImageConfig(Config):
    views: Annotated[dict[str, View], BeforeValidator(_without_removed), Field(min_length=1)]
    ramp: Ramp = Ramp()
    normalise: Normalise | None = None  # default: measured
    centre_share: float = Field(0.875, gt=0, le=1)  # of the shorter side, in the view used for evaluation
    channels: PositiveInt | None = None  # default: the data's
    bits: Annotated[Literal[8, 16], BeforeValidator(int)] | None = None
    front: FrontName | None = None  # a fixed change to the backbone's input
    loader: LoaderName = "auto"
    loading: Loading = Loading()
    augment: Backend = "fused"


def preprocessing_for(config: ImageConfig, source: Source) -> Preprocessing:
    workers = Workers(config.loading.threads)
    found = survey(source, workers, config.channels, config.bits).format
    given = config.normalise if found == RGB else None
    statistics = Statistics(given.mean, given.std) if given else measure(source, found, workers)
    return Preprocessing(found, statistics, next(iter(config.views.values())).size, config.centre_share)


def open_feed(
    config: ImageConfig,
    source: Source,
    preprocessing: Preprocessing,
    device: torch.device,
    dtype: torch.dtype,
    scratch: Path | None,
) -> ImageFeed:
    views = list(config.views.values())
    return ImageFeed(
        source, views, preprocessing, device, dtype, config.loader, config.loading, config.augment, scratch
    )
