"""Models of the transformers library, for images and for text."""

import json
from typing import Any

import torch
from torch import nn

from ..common.errors import UserError, import_extra


def library() -> Any:
    transformers = import_extra("transformers", "pip install transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def from_options(options: dict[str, Any]) -> Any:
    """With fresh weights."""
    return _without_pooler(library().AutoModel.from_config(library().AutoConfig.for_model(**options)))


def from_pretrained(repository: str) -> Any:
    net, report = library().AutoModel.from_pretrained(
        repository, use_safetensors=True, output_loading_info=True, dtype=torch.float32
    )
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise UserError(f"{repository} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    return _without_pooler(net)


def options_of(net: Any) -> dict[str, Any]:
    return json.loads(net.config.to_json_string(use_diff=False))


def _without_pooler(net: Any) -> Any:
    """Its weights would get no gradient, which DDP does not allow. Nor would the token for masked patches."""
    if isinstance(getattr(net, "pooler", None), nn.Module) and list(net.pooler.parameters()):
        net.pooler = None
    for name, parameter in net.named_parameters():
        parameter.requires_grad_("mask_token" not in name)
    return net
