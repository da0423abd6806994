"""The settings of a run on images, and the preprocessing and feed that they ask for."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from ...common.errors import UserError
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


class ImagePipeline(GivenRange):
    """From files to views, whoever runs the training loop."""

    views: Annotated[dict[str, View], BeforeValidator(_without_removed), Field(min_length=1)]
    """The augmented views of each image, by name. Setting a view to null removes it."""
    normalise: Normalise | None = None
    """The mean and deviation of 8-bit RGB input. By default they are measured."""
    centre_share: float | None = Field(None, gt=0, le=1)
    """The share of the shorter side that evaluation sees. By default the weights', or 0.875 (1 up to 32 px)."""
    whole_picture: bool | None = None
    """Evaluation sees the whole picture, stretched to fit, and not its centre. By default, as the weights do."""
    channels: PositiveInt | None = None
    """The number of bands to train on. By default, the data's."""
    bits: Annotated[Literal[8, 16], BeforeValidator(int)] | None = None
    """The precision in which pictures are cropped. By default 8 for 8-bit data, and 16 for any other."""
    loader: LoaderName = "auto"
    """The library that decodes and crops."""
    loading: Loading = Loading()
    """The loader's threads, memory and tolerance of bad files."""
    augment: Backend = "fused"
    """Whether colours are changed by viewmill's own kernels or by Kornia."""

    @model_validator(mode="after")
    def _one_evaluation_view(self) -> Self:
        if self.whole_picture and self.centre_share not in (None, 1):
            raise ValueError("whole_picture leaves no centre to crop. Set centre_share to null")
        return self


class ImageConfig(ImagePipeline, Config):
    ramp: Ramp = Ramp()
    """Smaller views early in the run."""
    front: FrontName | None = None
    """A fixed change to the backbone's input."""
    zero_init_residual: bool = False
    """Start the last norm of each block of a torchvision ResNet at zero, as timm does for its own."""


def for_images(config: Config, recipe: object) -> ImageConfig:
    if not isinstance(config, ImageConfig):
        raise UserError(f"{recipe} is not a recipe for images.")
    return config


def preprocessing_for(config: ImageConfig, source: Source) -> Preprocessing:
    """What a run from random weights would use."""
    return _resumed_preprocessing(config) or measured_preprocessing(config, source)


def measured_preprocessing(config: ImagePipeline, source: Source) -> Preprocessing:
    workers = Workers(config.loading.threads)
    found = survey(source, workers).choose_format(config.channels, config.bits, config.value_range, config.no_data)
    given = config.normalise if found == RGB else None
    statistics = Statistics(given.mean, given.std) if given else measure(source, found, workers)
    height, width = next(iter(config.views.values())).shape
    size = min(height, width)
    default_share = 1.0 if size <= WHOLE_PICTURE_SIZE else USUAL_CENTRE_SHARE
    return _with_chosen_crop(config, Preprocessing(found, statistics, size, default_share, aspect=width / height))


def _with_chosen_crop(config: ImagePipeline, default: Preprocessing) -> Preprocessing:
    whole_picture = config.whole_picture
    if whole_picture is None:
        whole_picture = default.whole_picture and config.centre_share is None
    return replace(default, centre_share=config.centre_share or default.centre_share, whole_picture=whole_picture)


def settled_preprocessing(config: ImageConfig, of_weights: Preprocessing) -> Preprocessing:
    """What a run uses, given what its starting weights ask for."""
    return _resumed_preprocessing(config) or _with_chosen_crop(config, of_weights)


def _resumed_preprocessing(config: ImageConfig) -> Preprocessing | None:
    """A stopped run goes on with what it began with, even if this version would measure something else."""
    stored = stored_encoder(config.out)
    if stored is None or "preprocessing" not in stored:
        return None
    return Preprocessing.from_description(stored["preprocessing"])


def open_feed(
    config: ImagePipeline,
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
