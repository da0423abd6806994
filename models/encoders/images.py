"""Image encoders: untrained, from a run, or from a public model."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...common.errors import UserError
from ...common.tensor_files import read_tensors
from ...pipelines.images.pixels import RGB, PixelFormat
from ...pipelines.images.preprocessing import Preprocessing
from ...pipelines.images.survey import Statistics
from .. import hugging_face, vision
from ..backbone import Backbone
from ..networks import Front, FrontName
from ..vision import Architecture
from .base import Encoder, load_strictly, read_weights
from .public import is_public, is_public_name, public_model

IMAGENET = Preprocessing(RGB, Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 224, 0.875)
CLASSIFIERS = ("fc.", "head.", "classifier.")


@dataclass
class ImageEncoder(Encoder):
    backbone: Backbone
    architecture: Architecture
    preprocessing: Preprocessing
    front: FrontName | None = None

    def with_front(self, name: FrontName | None) -> "ImageEncoder":
        if name is not None:
            if self.preprocessing.format.channels != 3:
                raise UserError(f"The {name} front takes RGB images, but the data is {self.preprocessing.format}.")
            statistics = self.preprocessing.statistics
            self.front, self.backbone.front = name, Front(name, statistics.mean, statistics.std)
        return self

    @classmethod
    def untrained(cls, network: str | nn.Module | Architecture, preprocessing: Preprocessing) -> "ImageEncoder":
        channels = preprocessing.format.channels
        if isinstance(network, nn.Module):
            return cls(Backbone(network), Architecture(vision.CUSTOM, channels), preprocessing)
        if isinstance(network, str):
            network = vision.choose_architecture(network, channels, preprocessing.size)
        return cls(vision.build(network), network, preprocessing)

    def untrained_twin(self) -> "ImageEncoder":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.untrained(self.architecture, self.preprocessing).with_front(self.front).check_sizes()

    def check_sizes(self, sizes: Iterable[int] = ()) -> "ImageEncoder":
        vision.measure_width(self.backbone, self.preprocessing.format.channels, sizes or [self.preprocessing.size])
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
) -> ImageEncoder:
    """From a run, a safetensors file, or a public model's name or folder.

    A run that continues from the weights passes what it `wanted`: its view size is kept, and the weights'
    normalisation. Files that viewmill did not write need the `backbone`'s name.
    """
    if is_public(where):
        encoder = _load_public(where, wanted)
    else:
        encoder = _load_file(Path(where).expanduser(), wanted, backbone, network)
    if wanted:
        encoder.preprocessing = encoder.preprocessing.continued_on(wanted, where)
    encoder.preprocessing = replace(encoder.preprocessing, size=size or encoder.preprocessing.size)
    return encoder.check_sizes()


def _load_file(path: Path, wanted: Preprocessing | None, backbone: str, network: nn.Module | None) -> ImageEncoder:
    tensors, description = read_weights(path, "images")
    if description:
        preprocessing = Preprocessing.from_description(description["preprocessing"])
        encoder = ImageEncoder.untrained(network or Architecture(**description["architecture"]), preprocessing)
        encoder.with_front(description["front"])
    elif network or backbone:
        foreign = IMAGENET if wanted is None or wanted.format == RGB else wanted
        encoder = ImageEncoder.untrained(network or backbone, foreign)
        own = encoder.backbone.net.state_dict()
        tensors = {name: value for name, value in tensors.items() if name in own or not name.startswith(CLASSIFIERS)}
    else:
        raise UserError(f"{path} does not say which network it is for. Name it with --backbone.")
    load_strictly(encoder.backbone.net, tensors, path)
    return encoder


def _load_public(where: str | Path, wanted: Preprocessing | None) -> ImageEncoder:
    with public_model(where) as model:
        if "pretrained_cfg" in (config := model.json("config.json")):
            return _from_timm(config, model.file("model.safetensors"), wanted)
        return _from_transformers(model.repository, model.json("preprocessor_config.json"))


def _from_timm(config: dict[str, Any], weights: Path, wanted: Preprocessing | None) -> ImageEncoder:
    """timm adapts the first layer to other bands than RGB, whose statistics are then the data's own."""
    card = config["pretrained_cfg"]
    if card["input_size"][0] != 3:  # timm would replace the first layer with a random one, in silence
        raise ValueError("timm can only start from RGB weights. Give the run itself.")
    statistics = Statistics(tuple(card["mean"]), tuple(card["std"]))
    preprocessing = Preprocessing(RGB, statistics, card["input_size"][-1], card.get("crop_pct", 0.875))
    if wanted and wanted.format not in (RGB, PixelFormat(1, 8)):
        preprocessing = wanted
    read_tensors(weights, prefix=None)  # refuses a damaged file by name
    name, channels = config["architecture"], preprocessing.format.channels
    card = {**card, "file": str(weights), "custom_load": False}
    given = {
        key: value for key, value in config.get("model_args", {}).items() if key not in ("in_chans", "num_classes")
    }
    net, options = vision.create_timm(
        name, channels, card["input_size"][-1], given, pretrained=True, pretrained_cfg=card
    )
    return ImageEncoder(vision.Timm(net), Architecture(vision.TIMM + name, channels, options), preprocessing)


def _from_transformers(repository: str, card: dict[str, Any]) -> ImageEncoder:
    net = hugging_face.from_pretrained(repository)

    def side(entry: Any) -> int:
        return min(entry.values()) if isinstance(entry, dict) else entry

    resized = side(card["size"])
    size = side(card["crop_size"]) if card.get("do_center_crop") else resized
    statistics = Statistics(tuple(card["image_mean"]), tuple(card["image_std"]))
    preprocessing = Preprocessing(RGB, statistics, size, card.get("crop_pct") or size / resized)
    architecture = Architecture(vision.TRANSFORMERS + repository, 3, hugging_face.options_of(net))
    return ImageEncoder(vision.Transformers(net), architecture, preprocessing)
