"""Image encoders: untrained, from a run, or from a public model."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import UserError, import_extra
from ..models import vision
from ..models.backbone import Backbone
from ..models.networks import Front, FrontName
from ..models.vision import Architecture
from ..pipelines.feed import Preprocessing
from ..pipelines.pixels import RGB, PixelFormat
from ..pipelines.survey import Statistics
from .encoder import Encoder, load_strictly, read_weights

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
            "preprocessing": asdict(self.preprocessing),
            "front": self.front,
        }


def is_public_name(name: str) -> bool:
    """`owner/model`, or timm's `model.tag`."""
    return bool(re.fullmatch(r"[\w-]+/[\w.-]+|\w+\.[\w-]+", name)) and not name.endswith(".safetensors")


def starting_weights(weights: str | None, backbone: str) -> str | None:
    """What a run starts from. A public model given as the backbone brings its weights."""
    return weights or (backbone if is_public_name(backbone) else None)


def load_image_encoder(
    where: str | Path, wanted: Preprocessing | None = None, backbone: str = "", network: nn.Module | None = None
) -> ImageEncoder:
    """From a run, a safetensors file, or a public model's name or folder.

    A run that continues from the weights passes what it `wanted`: its view size is kept, and the weights'
    normalisation. Files that viewmill did not write need the `backbone`'s name.
    """
    path = Path(where).expanduser()
    if (path / "config.json").is_file() or (
        not path.exists() and is_public_name(str(where)) and not Path(path.parts[0]).is_dir()
    ):
        encoder = _load_public(str(where), wanted)
    elif not path.exists():
        raise UserError(f"{where} does not exist.")
    else:
        encoder = _load_file(path, wanted, backbone, network)
    if wanted:
        own = encoder.preprocessing
        if own.format.channels != wanted.format.channels and (own.format, wanted.format) != (RGB, PixelFormat(1, 8)):
            raise UserError(f"{where} takes {own.format} images, but the data is {wanted.format}.")
        kept = own if own.format.bits == wanted.format.bits else wanted
        encoder.preprocessing = replace(wanted, format=kept.format, statistics=kept.statistics)
    return encoder.check_sizes()


def _load_file(path: Path, wanted: Preprocessing | None, backbone: str, network: nn.Module | None) -> ImageEncoder:
    tensors, description = read_weights(path)
    if description.get("domain", "images") != "images":
        raise UserError(f"{path} holds an encoder of {description['domain']}, not of images.")
    if description:
        stored = description["preprocessing"]
        statistics = Statistics(*(tuple(stored["statistics"][key]) for key in ("mean", "std")))
        preprocessing = Preprocessing(
            PixelFormat(**stored["format"]), statistics, stored["size"], stored["centre_share"]
        )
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


def _load_public(name: str, wanted: Preprocessing | None) -> ImageEncoder:
    from huggingface_hub import hf_hub_download

    is_folder = Path(name).is_dir()
    repository = name if is_folder or "/" in name else f"timm/{name}"

    def fetch(file: str) -> Path:
        return Path(name, file) if is_folder else Path(hf_hub_download(repository, file))

    try:
        config = json.loads(fetch("config.json").read_text())
        if "pretrained_cfg" in config:
            return _from_timm(config, fetch("model.safetensors"), wanted)
        return _from_transformers(repository, json.loads(fetch("preprocessor_config.json").read_text()))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{name} is not a run, and cannot be loaded as a public model: {reason}") from error


def _from_timm(config: dict[str, Any], weights: Path, wanted: Preprocessing | None) -> ImageEncoder:
    """timm adapts the first layer to other bands than RGB, whose statistics are then the data's own."""
    card = config["pretrained_cfg"]
    if card["input_size"][0] != 3:  # timm would replace the first layer with a random one, in silence
        raise ValueError("timm can only start from RGB weights. Give the run itself.")
    statistics = Statistics(tuple(card["mean"]), tuple(card["std"]))
    preprocessing = Preprocessing(RGB, statistics, card["input_size"][-1], card.get("crop_pct", 0.875))
    if wanted and wanted.format not in (RGB, PixelFormat(1, 8)):
        preprocessing = wanted
    read_weights(weights)  # refuses a damaged file by name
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
    transformers = import_extra("transformers", "pip install transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    net, report = transformers.AutoModel.from_pretrained(
        repository, use_safetensors=True, output_loading_info=True, dtype=torch.float32
    )
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise UserError(f"{repository} lacks {len(missing)} of its model's weights, such as {missing[0]}.")

    def side(entry: Any) -> int:
        return min(entry.values()) if isinstance(entry, dict) else entry

    resized = side(card["size"])
    size = side(card["crop_size"]) if card.get("do_center_crop") else resized
    statistics = Statistics(tuple(card["image_mean"]), tuple(card["image_std"]))
    preprocessing = Preprocessing(RGB, statistics, size, card.get("crop_pct") or size / resized)
    architecture = Architecture(
        vision.TRANSFORMERS + repository, 3, json.loads(net.config.to_json_string(use_diff=False))
    )
    return ImageEncoder(vision.Transformers(vision.without_pooler(net)), architecture, preprocessing)
