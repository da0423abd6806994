"""The settings of a run on images, and the preprocessing and feed that they ask for."""

from dataclasses import replace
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
from ...pipelines.images.value_range import GivenRange
from ...pipelines.images.views import Ramp, View
from ..config import Config
from ..run_record import stored_encoder

WHOLE_PICTURE_SIZE = 32  # views this small are of pictures that have no margin to spare
USUAL_CENTRE_SHARE = 0.875


class Normalise(Settings):
    """For 8-bit RGB. Other data is normalised by the statistics of its own bands."""

    mean: tuple[float, float, float]
    """Of red, green and blue, on a scale from 0 to 1."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    """Their standard deviations, on the same scale."""


def _without_removed(views: Any) -> Any:
    if not isinstance(views, dict):
        return views
    return {name: view for name, view in views.items() if view is not None}


class ImageConfig(GivenRange, Config):
    views: Annotated[dict[str, View], BeforeValidator(_without_removed), Field(min_length=1)]
    """The augmented views of each image, by name. Setting a view to null removes it."""
    ramp: Ramp = Ramp()
    """Smaller views early in the run."""
    normalise: Normalise | None = None
    """The mean and deviation of 8-bit RGB input. By default they are measured."""
    centre_share: float | None = Field(None, gt=0, le=1)
    """The share of the shorter side that evaluation sees. By default the weights', or 0.875 (1 up to 32 px)."""
    channels: PositiveInt | None = None
    """The number of bands to train on. By default, the data's."""
    bits: Annotated[Literal[8, 16], BeforeValidator(int)] | None = None
    """The precision in which pictures are cropped. By default 8 for 8-bit data, and 16 for any other."""
    front: FrontName | None = None
    """A fixed change to the backbone's input."""
    zero_init_residual: bool = False
    """Start the last norm of each block of a torchvision ResNet at zero, as timm does for its own."""
    loader: LoaderName = "auto"
    """The library that decodes and crops."""
    loading: Loading = Loading()
    """The loader's threads, memory and tolerance of bad files."""
    augment: Backend = "fused"
    """Whether colours are changed by viewmill's own kernels or by Kornia."""


def preprocessing_for(config: ImageConfig, source: Source) -> Preprocessing:
    """What a run from random weights would use."""
    resumed = _resumed_preprocessing(config)
    if resumed is not None:
        return resumed
    workers = Workers(config.loading.threads)
    found = survey(source, workers).choose_format(config.channels, config.bits, config.value_range, config.no_data)
    given = config.normalise if found == RGB else None
    statistics = Statistics(given.mean, given.std) if given else measure(source, found, workers)
    size = next(iter(config.views.values())).size
    default_share = 1.0 if size <= WHOLE_PICTURE_SIZE else USUAL_CENTRE_SHARE
    return Preprocessing(found, statistics, size, config.centre_share or default_share)


def settled_preprocessing(config: ImageConfig, of_weights: Preprocessing) -> Preprocessing:
    """What a run uses, given what its starting weights ask for."""
    centre_share = config.centre_share or of_weights.centre_share
    return _resumed_preprocessing(config) or replace(of_weights, centre_share=centre_share)


def _resumed_preprocessing(config: ImageConfig) -> Preprocessing | None:
    """A stopped run goes on with what it began with, even if this version would measure something else."""
    stored = stored_encoder(config.out)
    if stored is None or "preprocessing" not in stored:
        return None
    return Preprocessing.from_description(stored["preprocessing"])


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
