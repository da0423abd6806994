"""Finding parameters that a loss may not reach, of which DDP must be told."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def without_saved_tensors() -> Iterator[None]:
    """A pass that records its graph, but keeps none of the activations that backward would need."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
        yield


def has_unused_parameters(network: nn.Module, outputs: Iterable[Tensor]) -> bool:
    """Whether any one of the outputs is computed without some trainable parameter."""
    trainable = {parameter for parameter in network.parameters() if parameter.requires_grad}
    return any(trainable - _leaves(output) for output in outputs)


def _leaves(output: Tensor) -> set[Tensor]:
    seen = set()
    waiting = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
