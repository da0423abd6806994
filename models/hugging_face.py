"""Models of the transformers library, for images and for text."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..common.errors import UserError, import_extra


def library() -> Any:
    transformers = import_extra("transformers", "pip install transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def _checked_config() -> Iterator[None]:
    """transformers has an exception of its own for a config value of the wrong type."""
    from huggingface_hub.errors import StrictDataclassError

    try:
        yield
    except StrictDataclassError as error:
        raise ValueError(" ".join(str(error).split())) from error


def overridden(config: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A config takes any key in silence, so a misspelt one is refused here."""
    for key in options:
        if key not in config:
            raise TypeError(f"the config of {config['model_type']} has no key {key!r}")
    return {**config, **options}


def _config(options: Mapping[str, Any]) -> Any:
    with _checked_config():
        return library().AutoConfig.for_model(**options)


def from_options(options: Mapping[str, Any]) -> Any:
    """With fresh weights."""
    net = library().AutoModel.from_config(_config(options), trust_remote_code=False, dtype=torch.float32)
    return _without_spare_weights(net)


def read_config(repository: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Of a model of images and text, such as CLIP, the half for images."""
    with _checked_config():
        config = library().AutoConfig.from_pretrained(repository, trust_remote_code=False)
    if config.model_type in ("clip", "siglip"):
        config = config.vision_config
    return overridden(options_of(config), options)


def from_pretrained(repository: str, config: Mapping[str, Any]) -> Any:
    net, report = library().AutoModel.from_pretrained(
        repository,
        config=_config(config),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        dtype=torch.float32,
    )
    missing = [name for name in report["missing_keys"] if not name.startswith("pooler.")]
    if missing:
        raise UserError(f"{repository} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    return _without_spare_weights(net)


def options_of(config: Any) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


def _without_spare_weights(net: Any) -> Any:
    """BERT's and ViT's pooler is a tanh layer that most checkpoints leave random. The mask token is seldom used."""
    pooler = getattr(net, "pooler", None)
    if isinstance(pooler, nn.Module) and any(isinstance(layer, nn.Linear) for layer in pooler.modules()):
        net.pooler = None
    for name, parameter in net.named_parameters():
        parameter.requires_grad_("mask_token" not in name)
    return net
