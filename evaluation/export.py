"""Weights for other libraries, each with its preprocessing. An export is loaded back and compared before it is kept."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..common.errors import UserError, import_extra
from ..common.files import deliver
from ..models import networks, transformers_vision, vision
from ..models.encoders.base import Encoder
from ..models.encoders.images import ImageEncoder

# The first suffix is the one used inside a folder.
SUFFIXES = {
    "torchvision": (".safetensors", ".pth", ".pt"),
    "timm": (".safetensors", ".pth", ".pt"),
    "onnx": (".onnx",),
    "detectron2": (".pth",),
    "transformers": (".safetensors",),
}
TARGETS = {"images": tuple(SUFFIXES), "text": ("sentence-transformers", "transformers")}
ALL_SUFFIXES = {".pkl", ".bin", *(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)}
# Backbone options that leave a ResNet's trained layers as they are.
TRAINING_OPTIONS = {"zero_init_residual", "zero_init_last", "drop_rate", "drop_path_rate", "drop_block_rate"}
Reloaded = Callable[[Tensor], Tensor]


def preprocessing_card(encoder: ImageEncoder) -> dict[str, Any]:
    card = encoder.preprocessing.card() | {"front": encoder.front, "features": encoder.backbone.width}
    if encoder.front:
        statistics = encoder.preprocessing.statistics
        card |= {"front_mean": statistics.mean, "front_std": statistics.std}
    return card


def export(encoder: Encoder, target: str, out: Path) -> list[Path]:
    """`out` is a new folder, or a weights file, beside which the other files go. Returns all that were written."""
    domain = encoder.description()["domain"]
    targets = TARGETS.get(domain, ())
    if target not in targets:
        advice = f"Export it to {' or '.join(targets)}" if targets else "Write its features with `viewmill embed`"
        raise UserError(f"An encoder of {domain} cannot be exported to {target}. {advice}.")
    with _scratch_folder() as folder:
        if isinstance(encoder, ImageEncoder):
            return _export_images(encoder, target, out, folder)
        from ..models.encoders.text import TextEncoder  # a run on images never loads the libraries for text

        assert isinstance(encoder, TextEncoder)
        encoder.write_for_sentence_transformers(folder)
        files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        return deliver({path: out / path.relative_to(folder) for path in files})


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot prepare the export in {tempfile.gettempdir()}: {error}") from error


@torch.no_grad()
def _export_images(encoder: ImageEncoder, target: str, out: Path, folder: Path) -> list[Path]:
    is_file = out.suffix.lower() in ALL_SUFFIXES and target != "transformers"
    if is_file and out.suffix not in SUFFIXES[target]:
        raise UserError(f"An export to {target} is a folder, or a file that ends in {' or '.join(SUFFIXES[target])}.")
    encoder.backbone.cpu().eval()
    card = preprocessing_card(encoder)
    if target in ("torchvision", "timm"):
        card["network"] = _network(encoder, target)
    weights = folder / (out.name if is_file else f"model{SUFFIXES[target][0]}")
    weights.with_name(f"{weights.stem}.preprocessing.json").write_text(json.dumps(card, indent=1))

    example = torch.randn(2, card["channels"], *encoder.preprocessing.shape, generator=torch.Generator().manual_seed(0))
    reloaded = WRITERS[target](encoder, weights, example)
    expected = encoder.backbone(example)
    if reloaded and (reloaded(example) - expected).abs().max() > 1e-3 * expected.abs().max():
        raise UserError(f"{encoder.architecture.name} gives other features in {target}. Export it to onnx.")

    files = sorted(folder.iterdir())
    if is_file:  # the others would claim general names in a folder that is not ours
        return deliver({path: out.parent / path.name for path in files if path.name.startswith(weights.stem + ".")})
    return deliver({path: out / path.name for path in files})


def _network(encoder: ImageEncoder, library: str) -> dict[str, Any]:
    architecture = encoder.architecture
    name = architecture.name.removeprefix(vision.TIMM)
    native = name == "small" if library == "torchvision" else architecture.name.startswith(vision.TIMM)
    if not (native or vision.TORCHVISION_RESNET.fullmatch(name)):
        raise UserError(f"{library} has no network like {architecture.name}. Export it to onnx, or to its own library.")
    # Another library has other arguments. If they change the features, the comparison refuses the export.
    is_own_library = architecture.name.startswith(vision.TIMM) == (library == "timm")
    options = architecture.options if is_own_library else {}
    return {"library": library, "name": name, "channels": architecture.channels, "options": options}


def _state(encoder: ImageEncoder) -> dict[str, Tensor]:
    return {name: value.contiguous() for name, value in encoder.backbone.net.state_dict().items()}


def _torchvision(encoder: ImageEncoder, weights: Path, example: Tensor) -> Reloaded:
    save = save_file if weights.suffix == ".safetensors" else torch.save
    save(_state(encoder), weights)
    shutil.copyfile(networks.__file__, weights.with_name("load.py"))
    return networks.load(weights)


def _timm(encoder: ImageEncoder, weights: Path, example: Tensor) -> Reloaded:
    import timm

    script: Any = _torchvision(encoder, weights, example)
    network = _network(encoder, "timm")
    is_plain = not (encoder.front or network["name"].endswith(networks.CIFAR_STEM))  # timm's config cannot say these
    if not is_plain or weights.name != "model.safetensors":
        return script
    card = preprocessing_card(encoder)
    # With the names of these layers, timm can add a classifier and change the number of channels.
    own = script.pretrained_cfg
    layers = {key: own[key] for key in ("first_conv", "classifier") if key in own}
    config = {
        "architecture": network["name"],
        "num_classes": 0,
        "model_args": {"in_chans": card["channels"], **network["options"]},
        "pretrained_cfg": {
            "input_size": [card["channels"], *encoder.preprocessing.shape],
            "interpolation": "bilinear",
            "crop_pct": card["crop_share"],
            "crop_mode": "squash" if encoder.preprocessing.whole_picture else "center",
            "mean": card["mean"],
            "std": card["std"],
            "num_classes": 0,
            **layers,
        },
    }
    weights.with_name("config.json").write_text(json.dumps(config, indent=1))
    return timm.create_model(f"local-dir:{weights.parent}", pretrained=True).eval()


def _transformers(encoder: ImageEncoder, weights: Path, example: Tensor) -> None:
    if not isinstance(encoder.backbone, transformers_vision.Transformers) or encoder.front:
        raise UserError(f"{encoder.architecture.name} is not a plain transformers model.")
    encoder.backbone.net.save_pretrained(weights.parent)
    card = preprocessing_card(encoder)
    height, width = encoder.preprocessing.shape
    resized = {"shortest_edge": card["resize"]}
    if encoder.preprocessing.whole_picture:
        resized = {"height": height, "width": width}
    elif height != width:
        raise UserError("transformers' processors cannot resize for an oblong centre crop. Export it to onnx.")
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": resized,
        "crop_size": {"height": height, "width": width},
        "do_center_crop": True,
        "resample": 2,
        "image_mean": card["mean"],
        "image_std": card["std"],
    }
    weights.with_name("preprocessor_config.json").write_text(json.dumps(processor, indent=1))


def _onnx(encoder: ImageEncoder, weights: Path, example: Tensor) -> Reloaded:
    advice = "pip install onnx onnxscript onnxruntime"
    import_extra("onnxscript", advice)
    runtime = import_extra("onnxruntime", advice)
    names: Any = {"input_names": ["images"], "output_names": ["features"]}
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        encoder.backbone, (example,), weights, dynamic_shapes=shapes, external_data=False, verbose=False, **names
    )
    session = runtime.InferenceSession(weights, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def detectron2_name(name: str) -> str:
    if name.startswith("layer"):
        name = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", name)
    else:
        name = f"stem.{name}"
    name = re.sub(r"bn(\d)", r"conv\1.norm", name)
    return name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")


def _detectron2(encoder: ImageEncoder, weights: Path, example: Tensor) -> None:
    match = re.fullmatch(r"resnet(18|34|50|101|152)", encoder.architecture.name.removeprefix(vision.TIMM))
    if not match or encoder.front:
        raise UserError(
            f"Detectron2 takes a plain ResNet with the 7×7 stem and no front, and this is {encoder.architecture.name}."
        )
    changed = ", ".join(sorted(encoder.architecture.options.keys() - TRAINING_OPTIONS))
    if changed:
        raise UserError(f"Detectron2 takes a plain ResNet, and this one was built with the options {changed}.")
    model = {detectron2_name(name): value for name, value in _state(encoder).items() if "num_batches" not in name}
    torch.save({"model": model, "__author__": "viewmill", "matching_heuristics": True}, weights)
    card = preprocessing_card(encoder)
    depth = int(match[1])
    # Detectron2's defaults differ on the colour order, the scale, the stride and the norm, and load without complaint.
    config = {
        "INPUT": {"FORMAT": "L" if card["channels"] == 1 else "RGB"},
        "MODEL": {
            "WEIGHTS": weights.name,
            "PIXEL_MEAN": [card["white"] * value for value in card["mean"]],
            "PIXEL_STD": [card["white"] * value for value in card["std"]],
            "BACKBONE": {"FREEZE_AT": 0},
            "RESNETS": {
                "DEPTH": depth,
                "STRIDE_IN_1X1": False,
                "NORM": "SyncBN",
                "RES2_OUT_CHANNELS": 64 if depth < 50 else 256,
            },
        },
    }
    weights.with_suffix(".yaml").write_text(yaml.safe_dump(config))


WRITERS: dict[str, Callable[[ImageEncoder, Path, Tensor], Reloaded | None]] = {
    "torchvision": _torchvision,
    "timm": _timm,
    "onnx": _onnx,
    "detectron2": _detectron2,
    "transformers": _transformers,
}
