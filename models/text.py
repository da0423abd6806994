"""Text backbones: a Hugging Face encoder, run without its padding where we know its layers."""

from collections import OrderedDict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.devices import products
from ..common.errors import UserError
from ..pipelines.text.vocabulary import Sentences
from .backbone import Backbone, Features
from .sentence_layers import LayerConfig, build_layer, pool, pooled_token, tanh_layer

Pooling = Literal["first", "mean", "max", "mean_sqrt_len_tokens", "weightedmean", "last"]
JOINT = "+"  # between poolings whose vectors are joined


class Layer(NamedTuple):
    """The parts of one of BERT's layers."""

    query: Any
    key: Any
    value: Any
    attention_dropout: Any
    mix: Any
    mix_dropout: Any
    first_norm: Any
    widen: Any
    activation: Any
    narrow: Any
    narrow_dropout: Any
    second_norm: Any


# The names of those parts, in that order.
BERT = (
    *(f"attention.self.{name}" for name in ("query", "key", "value", "dropout")),
    *(f"attention.output.{name}" for name in ("dense", "dropout", "LayerNorm")),
    *("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.dropout", "output.LayerNorm"),
)
DISTILBERT = (
    *(f"attention.{name}" for name in ("q_lin", "k_lin", "v_lin", "dropout", "out_lin")),
    *(None, "sa_layer_norm", "ffn.lin1", "ffn.activation", "ffn.lin2", "ffn.dropout", "output_layer_norm"),
)
# A model's type → where its layers are, and where each keeps its parts.
LAYOUTS: dict[str, tuple[str, tuple[Any, ...]]] = {
    "distilbert": ("transformer.layer", DISTILBERT),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), ("encoder.layer", BERT)),
}


class TextBackbone(Backbone[Sentences]):
    """`net.model` is the library's. After the pooling come a public model's `net.layers`, then the tanh `net.dense`."""

    net: Any

    def __init__(self, model: Any, pooling: str, dense: bool, layers: Sequence[LayerConfig] = ()) -> None:
        super().__init__(nn.Sequential(OrderedDict(model=model, layers=nn.Sequential(), dense=nn.Identity())))
        self.pooling = pooling
        self.layer_configs = list(layers)
        self.token_width: int = model.config.hidden_size
        self.width = self.token_width * len(pooling.split(JOINT))
        for config in layers:
            self.net.layers.append(build_layer(self.width, config))
            self.width = config.get("out_features", self.width)
        if dense:
            self.net.dense = tanh_layer(self.width)

    @property
    def has_dense(self) -> bool:
        return isinstance(self.net.dense, nn.Sequential)

    def _pooled(self, inputs: Sentences) -> Tensor:
        (states,) = self._states(inputs, [pooled_token(self.pooling, inputs)])
        return self._vectors(states, inputs)

    def _pooled_and_tokens(self, inputs: Sentences) -> Features:
        asked, states = self._states(inputs, [inputs.asked, pooled_token(self.pooling, inputs)])
        return Features(self._vectors(states, inputs), asked, (1, inputs.mask.shape[1]))

    def _maps(self, images: Sentences) -> list[Tensor]:
        raise UserError("A text backbone has no feature map. `features(sentences).tokens` gives its tokens' states.")

    def _vectors(self, states: Tensor, sentences: Sentences) -> Tensor:
        if self.pooling not in ("first", "last"):  # for those, the states are the pooled tokens' already
            states = torch.cat([pool(pooling, states, sentences) for pooling in self.pooling.split(JOINT)], 1)
        return self.net.dense(self.net.layers(states))

    def _states(self, sentences: Sentences, groups: Sequence[Tensor | None]) -> list[Tensor]:
        """The last layer's states for each group of places among the real tokens. None stands for all of them."""
        model = self.net.model
        config = model.config
        usual = getattr(config, "position_embedding_type", "absolute") == "absolute"
        if config.model_type not in LAYOUTS or not usual or getattr(config, "is_decoder", False):
            padded = model(input_ids=sentences.tokens, attention_mask=sentences.mask.long()).last_hidden_state
            states = _rows(padded.flatten(0, 1), sentences.places)
            return [_rows(states, group) for group in groups]
        where, layout = LAYOUTS[config.model_type]
        *earlier, last = (_parts(module, layout) for module in attrgetter(where)(model))
        states = _rows(model.embeddings(input_ids=sentences.tokens).flatten(0, 1), sentences.places)
        for layer in earlier:
            states = _feed_forward(layer, states, _attend(layer, states, sentences, config.num_attention_heads))
        mixed = _attend(last, states, sentences, config.num_attention_heads)
        # After the last attention, the other tokens have served their purpose.
        return [_feed_forward(last, _rows(states, group), _rows(mixed, group)) for group in groups]


def _rows(states: Tensor, places: Tensor | None) -> Tensor:
    return states if places is None else states.index_select(0, places)


def _parts(module: nn.Module, layout: Sequence[str | None]) -> Layer:
    return Layer(*(attrgetter(name)(module) if name else nn.Identity() for name in layout))


def _feed_forward(layer: Layer, states: Tensor, mixed: Tensor) -> Tensor:
    states = layer.first_norm(states + layer.mix_dropout(_linear(layer.mix, mixed)))
    change = _linear(layer.narrow, layer.activation(_linear(layer.widen, states)))
    return layer.second_norm(states + layer.narrow_dropout(change))


def _linear(layer: nn.Linear, states: Tensor) -> Tensor:
    return layer(states) if torch.is_grad_enabled() else products(states, layer.weight, layer.bias)


def _attend(layer: Layer, states: Tensor, sentences: Sentences, heads: int) -> Tensor:
    """Only here do tokens need to know their sentences, so only here are they padded."""

    def padded(values: Tensor) -> Tensor:
        whole = values.new_zeros(sentences.mask.numel(), values.shape[1]).index_copy_(0, sentences.places, values)
        return whole.view(*sentences.mask.shape, heads, -1).transpose(1, 2)

    query, key, value = (padded(_linear(part, states)) for part in layer[:3])
    dropout = layer.attention_dropout.p * layer.attention_dropout.training
    mixed = F.scaled_dot_product_attention(query, key, value, sentences.mask[:, None, None], dropout)
    return mixed.transpose(1, 2).reshape(-1, states.shape[1]).index_select(0, sentences.places)
