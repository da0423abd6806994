"""From a sentence's token states to its vector: the poolings and layers of sentence-transformers."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..pipelines.text.vocabulary import Sentences
from .heads import small_weights

LayerConfig = Mapping[str, Any]  # a `kind`, and the keys of that module's config in sentence-transformers
TANH = "torch.nn.modules.activation.Tanh"


def pooled_token(pooling: str, sentences: Sentences) -> Tensor | None:
    """Where each sentence's one pooled token is among the real ones, or None if the pooling reads them all."""
    if pooling not in ("first", "last"):
        return None
    lengths = sentences.mask.sum(1)
    return lengths.cumsum(0) - (lengths if pooling == "first" else 1)


def pool(pooling: str, states: Tensor, sentences: Sentences) -> Tensor:
    """`states` are those of all real tokens, in order."""
    places = pooled_token(pooling, sentences)
    if places is not None:
        return states[places]
    lengths = sentences.mask.sum(1, keepdim=True)
    owners = sentences.places // sentences.mask.shape[1]
    empty = states.new_zeros(len(sentences), states.shape[1])
    match pooling:
        case "mean":
            return empty.index_add(0, owners, states) / lengths
        case "mean_sqrt_len_tokens":
            return empty.index_add(0, owners, states) / lengths.sqrt()
        case "weightedmean":  # the nth token counts n times
            weights = sentences.places % sentences.mask.shape[1] + 1
            return empty.index_add(0, owners, states * weights[:, None]) / (lengths * (lengths + 1) // 2)
        case "max":
            return empty.scatter_reduce(0, owners[:, None].expand_as(states), states, "amax", include_self=False)
    raise ValueError(f"there is no pooling {pooling!r}")


class Dense(nn.Module):
    def __init__(self, width: int, config: LayerConfig) -> None:
        super().__init__()
        if config["in_features"] != width:
            raise ValueError(f"its Dense layer takes {config['in_features']} features, but the pooling gives {width}")
        self.linear = nn.Linear(width, config["out_features"], config.get("bias", True))
        self.activation = _activation(config.get("activation_function", TANH))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            same_width = width == config["out_features"]
            self.residual = nn.Identity() if same_width else nn.Linear(width, config["out_features"], bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


def _activation(path: str) -> nn.Module:
    """A file names it, so nothing is imported by that name."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in ("Identity", *torch.nn.modules.activation.__all__):
        raise ValueError(f"its Dense layer has the activation {path}, which is not one of torch.nn's")
    return getattr(nn, name)()


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


def build_layer(width: int, config: LayerConfig) -> nn.Module:
    """Its weights have the names that sentence-transformers gives them."""
    match config["kind"]:
        case "Dense":
            return Dense(width, config)
        case "LayerNorm":
            return LayerNorm(width)
        case "Dropout":
            return nn.Dropout(config["dropout"])
        case "Normalize":
            return Normalize()
    raise ValueError(f"it has a {config['kind']} module, which viewmill cannot read")


def tanh_layer(width: int) -> nn.Sequential:
    return nn.Sequential(small_weights(nn.Linear(width, width), std=0.02), nn.Tanh())
