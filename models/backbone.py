"""The interface through which methods and evaluation see any encoder."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

Network = TypeVar("Network", bound=nn.Module)


def average_pool(feature_map: Tensor) -> Tensor:
    # Pooling in this order keeps the gradient channels-last, which the layers below then need not convert.
    return feature_map.movedim(1, -1).flatten(1, -2).mean(1)


def batch_norms(network: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]


def momentum_copy(network: Network) -> Network:
    """A copy that gets no gradients, to be moved by `methods.ops.momentum_update`."""
    return copy.deepcopy(network).requires_grad_(False)


class Backbone(nn.Module):
    """Wraps `net`, whose weights keep the names that its own library gives them."""

    width: int  # of the pooled features
    chunks = 1  # above 1, gradient caching
    front: nn.Module  # a fixed change to the input, such as edges in place of colours
    pretrained = False
    keeps_statistics = False  # batch norm stays in evaluation mode, as suits pretrained weights

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net, self.front = net, nn.Identity()

    def pooled(self, inputs: Any) -> Tensor:
        """(samples, width)."""
        return self._pooled(self.front(inputs))

    def maps(self, images: Tensor) -> list[Tensor]:
        """Each stage's (images, channels, height, width) output, from the input towards the top."""
        return self._maps(self.front(images))

    def _pooled(self, inputs: Any) -> Tensor:
        features = self.net(inputs)
        return average_pool(features) if features.ndim > 2 else features

    def _maps(self, images: Tensor) -> list[Tensor]:
        feature_map = self.net(images)
        return [feature_map if feature_map.ndim > 2 else feature_map[..., None, None]]

    def last_map(self, images: Tensor) -> Tensor:
        return self.maps(images)[-1]

    def forward(self, inputs: Any, spatial: bool = False) -> Tensor:
        encode = self.last_map if spatial else self.pooled
        return self._in_chunks(encode, inputs) if self.training and self.chunks > 1 else encode(inputs)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.keeps_statistics:
            for layer in batch_norms(self):
                layer.eval()
        return self

    def compile_passes(self, cuda_graphs: bool) -> None:
        # Each size of view, with and without gradients, is a graph. Past its limit, torch would run eagerly.
        torch._dynamo.config.recompile_limit = 64
        compiled = partial(torch.compile, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)
        self.__dict__.update(pooled=compiled(self.pooled), last_map=compiled(self.last_map))

    def _in_chunks(self, encode: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        """Gradient caching: keep only each chunk's output, and run it again, with the same randomness, in backward.

        Heads and the loss still see the whole batch, so every negative counts.
        """
        chunks, outputs = inputs.chunk(self.chunks), []
        for done, chunk in enumerate(chunks):
            with self._moving_statistics(partial(_chunk_momentum, done, len(chunks)), counted=done == 0):
                if torch.is_grad_enabled():
                    outputs.append(checkpoint(encode, chunk, use_reentrant=False, context_fn=self._first_and_replay))
                else:
                    outputs.append(encode(chunk))
        return torch.cat(outputs)

    def _first_and_replay(self) -> tuple[Any, Any]:
        return nullcontext(), self._moving_statistics(lambda _: 0.0, counted=False)

    @contextmanager
    def _moving_statistics(self, adjust: Callable[[float], float], counted: bool) -> Iterator[None]:
        saved: list[Any] = [(layer, layer.momentum, layer.num_batches_tracked) for layer in batch_norms(self)]
        for layer, momentum, count in saved:
            layer.momentum, layer.num_batches_tracked = adjust(momentum or 0.1), count if counted else count.clone()
        try:
            yield
        finally:
            for layer, momentum, count in saved:
                layer.momentum, layer.num_batches_tracked = momentum, count


def _chunk_momentum(done: int, chunks: int, momentum: float) -> float:
    """Applied in turn, these equal one update by `momentum` towards the mean of the chunks' statistics."""
    return momentum / (chunks * (1 - momentum) + (done + 1) * momentum)
