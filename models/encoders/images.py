"""Image encoders: untrained, from a run, or from a public model."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...common.errors import UserError
from ...common.tensor_files import read_tensors
from ...pipelines.images.pixels import RGB, PixelFormat
from ...pipelines.images.preprocessing import Preprocessing
from ...pipelines.images.survey import Statistics
from .. import timm_vision, transformers_vision, vision
from ..backbone import Backbone
from ..hugging_face import options_of
from ..networks import Front, FrontName
from ..options import NO_OPTIONS, Options, blaming
from ..vision import Architecture
from .base import Encoder, described_by, load_strictly, read_weights
from .foreign import backbone_tensors
from .public import PublicModel, is_public, is_public_name, public_model

IMAGENET = Preprocessing(RGB, Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 224, 0.875)
CONVNEXT_UNCROPPED = 384  # from this size on, its processor ignores `crop_pct`


@dataclass
class ImageEncoder(Encoder):
    backbone: Backbone[Tensor]
    architecture: Architecture
    preprocessing: Preprocessing
    front: FrontName | None = None

    def with_front(self, name: FrontName | None) -> "ImageEncoder":
        if name is not None:
            if self.preprocessing.format.channels != 3:
                raise UserError(f"The {name} front takes RGB images, but the data is {self.preprocessing.format}.")
            statistics = self.preprocessing.statistics
            self.front = name
            self.backbone.front = Front(name, statistics.mean, statistics.std)
        return self

    @classmethod
    def untrained(
        cls, network: str | nn.Module | Architecture, preprocessing: Preprocessing, options: Options = NO_OPTIONS
    ) -> "ImageEncoder":
        """`options` go to the library that builds the network. A user's own network is built already."""
        channels = preprocessing.format.channels
        if isinstance(network, nn.Module):
            return cls(Backbone(network), Architecture(vision.CUSTOM, channels), preprocessing)
        with blaming(options, network if isinstance(network, str) else network.name):
            if isinstance(network, str):
                architecture = vision.choose_architecture(network, channels, preprocessing.size, options)
            else:
                architecture = network.with_options(options)
            backbone = vision.build(architecture)
            if architecture.name.startswith(vision.TIMM):
                timm_vision.check_options(backbone.net, architecture.name.removeprefix(vision.TIMM), options)
        return cls(backbone, architecture, preprocessing)

    def untrained_twin(self) -> "ImageEncoder":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.untrained(self.architecture, self.preprocessing).with_front(self.front).check_sizes()

    def check_sizes(self, sizes: Collection[int] = ()) -> "ImageEncoder":
        """For views of the sizes that a run trains on, or else for the view that evaluation uses."""
        channels = self.preprocessing.format.channels
        vision.measure_width(self.backbone, channels, sizes or [self.preprocessing.size])
        if sizes:
            vision.find_unused_parameters(self.backbone, channels, min(sizes))
        return self

    @property
    def knn_temperature(self) -> float:
        """The usual ones: CIFAR's for small views, and ImageNet's otherwise."""
        return 0.1 if self.preprocessing.size <= 64 else 0.07

    def description(self) -> dict[str, Any]:
        return {
            "domain": "images",
            "architecture": asdict(self.architecture),
            "preprocessing": self.preprocessing.description(),
            "front": self.front,
        }


def starting_weights(weights: str | None, backbone: str) -> str | None:
    """What a run starts from. A public model given as the backbone brings its weights."""
    return weights or (backbone if is_public_name(backbone) else None)


def load_image_encoder(
    where: str | Path,
    wanted: Preprocessing | None = None,
    backbone: str = "",
    network: nn.Module | None = None,
    size: int | None = None,
    options: Options = NO_OPTIONS,
) -> ImageEncoder:
    """From a run, a weights file, or a public model's name or folder.

    A run that continues from the weights passes what it `wanted`: its view size is kept, and the weights'
    normalisation. Files that viewmill did not write need the `backbone`'s name.
    """
    if is_public(where):
        encoder = _load_public(where, wanted, options)
    else:
        encoder = _load_file(Path(where).expanduser(), wanted, backbone, network, options)
    if wanted:
        encoder.preprocessing = encoder.preprocessing.continued_on(wanted, where)
    encoder.preprocessing = replace(encoder.preprocessing, size=size or encoder.preprocessing.size)
    return encoder.check_sizes()


def _load_file(
    path: Path, wanted: Preprocessing | None, backbone: str, network: nn.Module | None, options: Options
) -> ImageEncoder:
    tensors, description = read_weights(path, "images")
    if description:
        with described_by(path):
            preprocessing = Preprocessing.from_description(description["preprocessing"])
            architecture = Architecture(**description["architecture"])
            encoder = ImageEncoder.untrained(network or architecture, preprocessing, options)
            encoder.with_front(description["front"])
    elif network or backbone:
        foreign = IMAGENET if wanted is None or wanted.format == RGB else wanted
        encoder = ImageEncoder.untrained(network or backbone, foreign, options)
        tensors = backbone_tensors(tensors, encoder.backbone.net.state_dict(), path)
    else:
        raise UserError(f"{path} does not say which network it is for. Name it with --backbone.")
    load_strictly(encoder.backbone.net, tensors, path)
    return encoder


def _load_public(where: str | Path, wanted: Preprocessing | None, options: Options) -> ImageEncoder:
    with public_model(where) as model, blaming(options, where):
        config = model.json("config.json")
        if "pretrained_cfg" in config:
            return _from_timm(config, model.file("model.safetensors"), wanted, options)
        return _from_transformers(model, options)


def _from_timm(config: dict[str, Any], weights: Path, wanted: Preprocessing | None, options: Options) -> ImageEncoder:
    """timm adapts the first layer to other bands than RGB, whose statistics are then the data's own."""
    card = config["pretrained_cfg"]
    if card["input_size"][0] != 3:  # timm would replace the first layer with a random one, in silence
        raise ValueError("timm can only start from RGB weights. Give the run itself.")
    _, height, width = card["input_size"]
    size = min(height, width)
    statistics = Statistics(tuple(card["mean"]), tuple(card["std"]))
    share = min(card.get("crop_pct", 0.875), 1)
    whole_picture = card.get("crop_mode") == "squash" and share == 1
    preprocessing = Preprocessing(RGB, statistics, size, share, aspect=width / height, whole_picture=whole_picture)
    if wanted and wanted.format not in (RGB, PixelFormat(1, 8)):
        preprocessing = wanted
    read_tensors(weights, prefix=None)  # refuses a damaged file by name
    name = config["architecture"]
    channels = preprocessing.format.channels
    vision.refuse_reserved(options)
    stored = {key: value for key, value in config.get("model_args", {}).items() if not vision.RESERVED.fullmatch(key)}
    card = {**card, "file": str(weights), "custom_load": False}
    if "num_classes" in config:  # the card's may be that of the model before its fine-tuning
        card["num_classes"] = config["num_classes"]
    net, taken = timm_vision.create(name, channels, size, {**stored, **options}, pretrained=True, pretrained_cfg=card)
    timm_vision.check_options(net, name, options)
    return ImageEncoder(timm_vision.wrap(net, taken), Architecture(vision.TIMM + name, channels, taken), preprocessing)


def _from_transformers(model: PublicModel, options: Options) -> ImageEncoder:
    backbone = transformers_vision.from_pretrained(model.repository, options)
    name = vision.TRANSFORMERS + model.repository
    architecture = Architecture(name, 3, options_of(backbone.net.config), backbone.pooling)
    # A processor of images and text keeps the image processor's settings inside its own.
    card = model.optional_json("processor_config.json").get("image_processor") or model.json("preprocessor_config.json")
    return ImageEncoder(backbone, architecture, _processor_preprocessing(card))


def _processor_preprocessing(card: dict[str, Any]) -> Preprocessing:
    def side(entry: int | dict[str, int | None]) -> int:
        return min(filter(None, entry.values())) if isinstance(entry, dict) else entry

    resized = side(card["size"])
    size = side(card["crop_size"]) if card.get("do_center_crop") else resized
    share = min(size / resized, 1)
    if card.get("crop_pct") and size < CONVNEXT_UNCROPPED:
        share = card["crop_pct"]
    statistics = Statistics((0.0,) * 3, (1.0,) * 3)
    if card.get("do_normalize", True):
        statistics = Statistics(tuple(card["image_mean"]), tuple(card["image_std"]))
    return Preprocessing(RGB, statistics, size, share)
