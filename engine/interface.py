"""The Python API. `viewmill.api` re-exports it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import nn

from ..common.devices import default_device
from ..common.errors import UserError
from ..common.progress import say
from ..common.settings import Settings
from ..evaluation.embedding import embed_data
from ..evaluation.export import preprocessing_card
from ..evaluation.label_free import LabelFreeScores, embed_sample
from ..methods import Method
from ..models.backbone import Backbone
from ..models.encoders.images import ImageEncoder
from ..models.encoders.loading import load_encoder
from ..pipelines.images.sources import open_dataset, open_source
from ..pipelines.images.transform import Transform
from .auto import AUTO
from .config import Paths
from .configure import load_config
from .curating import Curated, Curating, curate_data
from .explain import validated
from .inference import open_for_inference, require_images
from .loop import Training

Data = str | Path | Iterable[str | Path]  # one path, or several


class DataPaths(Settings):
    data: Paths
    """What to embed."""


class Sampling(Settings):
    samples: PositiveInt | None = None
    """The number of images to score. Null chooses it from the features' width."""


class Embedded(NamedTuple):
    embeddings: NDArray[np.float32]
    names: list[str]


def train(recipe: str | Path = AUTO, data: Data = (), out: str | Path = "", **settings: Any) -> Path:
    """Train, or resume, and return the run's folder.

    With no recipe, `auto` chooses one: `train(data=..., out=..., minutes=20)`.
    `settings` are the recipe's keys, such as `epochs=10` or `optimiser={"lr": 0.01}`. Two of them also take objects:
    `backbone`, a module from images to feature vectors or maps; and `method`, a subclass of `Method`, whose own
    settings then go in `method_settings`.
    """
    network = None
    if isinstance(settings.get("backbone"), nn.Module):
        network = settings["backbone"]
        settings["backbone"] = type(network).__name__
    method: type[Method] | None = None
    if isinstance(settings.get("method"), type):
        method = settings["method"]
        settings["method"] = settings.pop("method_settings", {})
    config, method_class = load_config(recipe, {**settings, "data": data, "out": out or None}, method)
    Training(config, method_class, network).run()
    return Path(out).expanduser()


def load_backbone(run: str | Path, network: nn.Module | None = None) -> Backbone:
    """A run's or a public model's backbone, in evaluation mode. For images, `preprocessing` describes its input.

    A run on your own module needs a fresh one as `network`.
    """
    encoder = load_encoder(run, network=network)
    if isinstance(encoder, ImageEncoder):
        encoder.backbone.preprocessing = preprocessing_card(encoder)  # type: ignore[assignment]
    return encoder.backbone.eval()


def transform(run: str | Path, network: nn.Module | None = None, data: Data | None = None) -> Transform:
    """What turns a PIL image into the backbone's input, as `embed` does.

    Deep images need `data`, the set whose value range to use, if the weights have no range for them.
    """
    encoder = load_encoder(run, network=network)
    if not isinstance(encoder, ImageEncoder):
        raise UserError(f"Only image encoders have a transform, and {run} is an encoder of other data.")
    if data is None:
        return Transform(encoder.preprocessing)
    return Transform(encoder.preprocessing.for_data(open_source(_data_paths(data))))


def embed(
    run: str | Path,
    data: Data,
    network: nn.Module | None = None,
    value_range: tuple[float, float] | None = None,
    no_data: float | None = None,
) -> Embedded:
    """The features of every readable image, or of each sentence, graph, node, user or item; and their names.

    For deep images, `value_range` gives the values of black and white, and `no_data` that of missing pixels.
    """
    paths = _data_paths(data)
    encoder = open_for_inference(run, network=network, value_range=value_range, no_data=no_data)
    features, names = embed_data(encoder, paths, default_device())
    return Embedded(features.cpu().numpy(), names)


def label_free_scores(
    run: str | Path, data: Data, network: nn.Module | None = None, samples: int | None = None
) -> LabelFreeScores:
    """RankMe and LiDAR of an image encoder, on at most `samples` of the data's training images."""
    sampling = validated(Sampling, {"samples": samples})
    dataset = open_dataset(_data_paths(data))
    say(dataset.account())
    encoder = require_images(open_for_inference(run, network=network), run)
    return embed_sample(encoder, dataset.train, default_device(), sampling.samples).scores()


def curate(data: Data, out: str | Path, run: str | Path | None = None, **settings: Any) -> Curated:
    """Write a list or a pack of the data's training images, without copies. `keep` also thins out common kinds.

    `run` describes the images; by default, a public model does. `settings` are the command's flags, such as `keep=0.5`.
    """
    return curate_data(validated(Curating, {**settings, "data": data, "out": out, "encoder": run}))


def _data_paths(data: Data) -> tuple[Path, ...]:
    paths = validated(DataPaths, {"data": data}).data
    if not paths:
        raise UserError("`data` names no path.")
    return paths
