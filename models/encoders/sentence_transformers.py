"""The files in which sentence-transformers keeps what follows the transformer, read and written."""

import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor, nn

from ...common.tensor_files import read_tensors
from ..sentence_layers import TANH, LayerConfig
from ..text import JOINT, TextBackbone
from .public import PublicModel

# A pooling → its key in the older configs, in the order in which the library joins several.
POOLING_KEYS = {
    "first": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "last": "pooling_mode_lasttoken",
}
LIBRARY_NAMES = {name: name for name in POOLING_KEYS} | {"first": "cls", "last": "lasttoken"}
SETTINGS_FILE = "sentence_bert_config.json"


class Modules(NamedTuple):
    """What a model does beside its transformer. The defaults are for a plain transformers model."""

    pooling: str = "first"
    layers: Sequence[LayerConfig] = ()
    weights: Sequence[dict[str, Tensor]] = ()  # of each layer
    normalised: bool = False  # at the very end
    longest: int | None = None  # tokens
    lower_case: bool = False


def read_modules(model: PublicModel) -> Modules:
    listed = model.optional_json("modules.json")
    if not listed:
        return Modules()
    general = model.optional_json("config_sentence_transformers.json")
    if general.get("prompts", {}).get(general.get("default_prompt_name")):
        raise ValueError("it puts a default prompt before every sentence, which viewmill does not")
    kinds = [module["type"].rpartition(".")[2] for module in listed]
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise ValueError(f"its modules are {', '.join(kinds)}, but viewmill needs a Transformer and then a Pooling")
    normalised = kinds[-1] == "Normalize"
    layers = []
    weights = []
    for kind, module in list(zip(kinds, listed, strict=True))[2 : len(kinds) - normalised]:
        folder = PurePosixPath(module["path"])
        layers.append(model.optional_json(f"{folder}/config.json") | {"kind": kind})
        has_weights = kind in ("Dense", "LayerNorm")
        weights.append(read_tensors(model.file(f"{folder}/model.safetensors"))[0] if has_weights else {})
    pooling = _read_pooling(model.json(f"{listed[1]['path']}/config.json"))
    settings = model.optional_json(SETTINGS_FILE)
    return Modules(
        pooling, layers, weights, normalised, settings.get("max_seq_length"), settings.get("do_lower_case", False)
    )


def _read_pooling(config: dict[str, Any]) -> str:
    if "pooling_mode" not in config:
        return JOINT.join(name for name, key in POOLING_KEYS.items() if config.get(key)) or "mean"
    modes = config["pooling_mode"]
    own_names = {theirs: ours for ours, theirs in LIBRARY_NAMES.items()}
    return JOINT.join(own_names.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes))


def _pooling_config(backbone: TextBackbone) -> dict[str, Any]:
    """In the older keys, which every version reads, unless they cannot give the order."""
    poolings = backbone.pooling.split(JOINT)
    config: dict[str, Any] = {"word_embedding_dimension": backbone.token_width}
    if poolings != [name for name in POOLING_KEYS if name in poolings]:
        return config | {"pooling_mode": [LIBRARY_NAMES[name] for name in poolings]}
    return config | {key: name in poolings for name, key in POOLING_KEYS.items()}


def write_modules(folder: Path, backbone: TextBackbone, longest: int, normalised: bool) -> None:
    stages: list[tuple[LayerConfig, nn.Module]] = [({"kind": "Pooling", **_pooling_config(backbone)}, nn.Identity())]
    stages += zip(backbone.layer_configs, backbone.net.layers, strict=True)
    if backbone.has_dense:
        widths = {"in_features": backbone.width, "out_features": backbone.width}
        dense = {"kind": "Dense", **widths, "bias": True, "activation_function": TANH}
        stages.append((dense, nn.ModuleDict({"linear": backbone.net.dense[0]})))
    if normalised:
        stages.append(({"kind": "Normalize"}, nn.Identity()))

    (folder / SETTINGS_FILE).write_text(json.dumps({"max_seq_length": longest, "do_lower_case": False}))
    listed = [_entry(0, "Transformer", "")]
    for number, (config, layer) in enumerate(stages, 1):
        place = folder / f"{number}_{config['kind']}"
        place.mkdir()
        (place / "config.json").write_text(json.dumps({key: value for key, value in config.items() if key != "kind"}))
        if layer.state_dict():
            save_file(layer.state_dict(), place / "model.safetensors")
        listed.append(_entry(number, config["kind"], place.name))
    (folder / "modules.json").write_text(json.dumps(listed, indent=1))


def _entry(number: int, kind: str, place: str) -> dict[str, Any]:
    return {"idx": number, "name": str(number), "path": place, "type": f"sentence_transformers.models.{kind}"}
