"""Text backbones: a Hugging Face encoder, run without its padding where we know its layers."""

from collections import OrderedDict
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.devices import products
from ..pipelines.text.vocabulary import Sentences
from .backbone import Backbone, Features

Pooling = Literal["first", "mean"]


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
    """It takes `Sentences`. `net.model` is the library's; `net.dense` is an optional tanh layer on the pooled state."""

    net: Any

    def __init__(self, model: Any, pooling: Pooling, dense: bool) -> None:
        self.width, self.pooling = model.config.hidden_size, pooling
        super().__init__(
            nn.Sequential(OrderedDict(model=model, dense=tanh_layer(self.width) if dense else nn.Identity()))
        )

    def _pooled(self, inputs: Sentences) -> Tensor:
        lengths = inputs.mask.sum(1)
        if self.pooling == "first":
            return self.net.dense(self.states(inputs, lengths.cumsum(0) - lengths))
        states, owners = self.states(inputs), inputs.places // inputs.mask.shape[1]
        return self.net.dense(
            states.new_zeros(len(lengths), self.width).index_add(0, owners, states) / lengths[:, None]
        )

    def _pooled_and_tokens(self, inputs: Sentences) -> Features:
        states = self.states(inputs)
        lengths = inputs.mask.sum(1)
        if self.pooling == "first":
            pooled = states[lengths.cumsum(0) - lengths]
        else:
            owners = inputs.places // inputs.mask.shape[1]
            pooled = states.new_zeros(len(lengths), self.width).index_add(0, owners, states) / lengths[:, None]
        return Features(self.net.dense(pooled), states[inputs.asked], (1, inputs.mask.shape[1]))

    def _maps(self, sentences: Sentences) -> list[Tensor]:
        """The states of the tokens that are to be predicted."""
        return [self.states(sentences, sentences.asked)]

    def states(self, sentences: Sentences, wanted: Tensor | None = None) -> Tensor:
        """The last layer's states of all real tokens in order, or of the `wanted` ones among them."""
        model = self.net.model
        config = model.config
        usual = getattr(config, "position_embedding_type", "absolute") == "absolute"
        if config.model_type not in LAYOUTS or not usual or getattr(config, "is_decoder", False):
            states = model(input_ids=sentences.tokens, attention_mask=sentences.mask.long()).last_hidden_state
            return states.flatten(0, 1).index_select(
                0, sentences.places if wanted is None else sentences.places[wanted]
            )
        where, layout = LAYOUTS[config.model_type]
        layers = attrgetter(where)(model)
        states = model.embeddings(input_ids=sentences.tokens).flatten(0, 1).index_select(0, sentences.places)
        for module in layers:
            layer = Layer(*(attrgetter(name)(module) if name else nn.Identity() for name in layout))
            mixed = _attend(layer, states, sentences, config.num_attention_heads)
            if module is layers[-1] and wanted is not None:  # the other tokens have served their purpose
                states, mixed = states.index_select(0, wanted), mixed.index_select(0, wanted)
            states = layer.first_norm(states + layer.mix_dropout(_linear(layer.mix, mixed)))
            change = _linear(layer.narrow, layer.activation(_linear(layer.widen, states)))
            states = layer.second_norm(states + layer.narrow_dropout(change))
        return states


def tanh_layer(width: int) -> nn.Sequential:
    layer = nn.Linear(width, width)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(layer, nn.Tanh())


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
